"""PRISME: a dial for thinking on any frozen language model.

Importing this package registers the model with transformers' Auto classes, and the adapter with
PEFT. Its public names are those of `__all__`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .terminal import start_logging

__version__ = "0.4.0"

_HOMES = {
    "ExactMatch": "evaluation.exact_match",
    "PrismeAdapterConfig": "model",
    "PrismeConfig": "model",
    "PrismeError": "errors",
    "PrismeForCausalLM": "model",
    "Router": "model.routers",
    "SuiteBuilder": "suite.builder",
    "SystemSpec": "methods",
    "fit": "api.fit",
    "from_adapter": "model.conversion",
    "load_suite": "suite.builder",
    "paired_bootstrap": "evaluation.statistics",
    "pipeline": "api.pipeline",
    "predict": "api.predict",
    "push_to_hub": "hub.publish",
    "register_router": "model.routers",
    "register_system": "methods",
    "seed_interval": "evaluation.statistics",
    "to_adapter": "model.conversion",
    "trace": "api.trace",
}
__all__ = [
    "ExactMatch",
    "PrismeAdapterConfig",
    "PrismeConfig",
    "PrismeError",
    "PrismeForCausalLM",
    "Router",
    "SuiteBuilder",
    "SystemSpec",
    "fit",
    "from_adapter",
    "load_suite",
    "paired_bootstrap",
    "pipeline",
    "predict",
    "push_to_hub",
    "register_router",
    "register_system",
    "seed_interval",
    "to_adapter",
    "trace",
]

if TYPE_CHECKING:
    from .api.fit import fit
    from .api.pipeline import pipeline
    from .api.predict import predict
    from .api.trace import trace
    from .errors import PrismeError
    from .evaluation.exact_match import ExactMatch
    from .evaluation.statistics import paired_bootstrap, seed_interval
    from .hub.publish import push_to_hub
    from .methods import SystemSpec, register_system
    from .model import PrismeAdapterConfig, PrismeConfig, PrismeForCausalLM
    from .model.conversion import from_adapter, to_adapter
    from .model.routers import Router, register_router
    from .suite.builder import SuiteBuilder, load_suite


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__


start_logging()
# The command line loads torch only once a command needs it, so that `--help` is instant.
if "_prisme_entry" not in sys.modules:
    import_module(".runtime", __name__)
