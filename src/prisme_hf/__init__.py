"""PRISME: a dial for thinking on any frozen language model.

Importing this package registers the model with transformers' Auto classes, and the adapter with
PEFT. Its public names are those of `__all__`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "ExactMatch": "tasks.exact_match",
    "PrismeAdapterConfig": "model",
    "PrismeConfig": "model",
    "PrismeError": "errors",
    "PrismeForCausalLM": "model",
    "Router": "model.routers",
    "SuiteBuilder": "tasks.suite.builder",
    "SystemSpec": "systems",
    "fit": "study.fit",
    "from_adapter": "model.conversion",
    "load_suite": "tasks.suite.builder",
    "paired_bootstrap": "scoring.statistics",
    "pipeline": "tools.pipeline",
    "predict": "tools.predict",
    "push_to_hub": "hub.publish",
    "register_router": "model.routers",
    "register_system": "systems",
    "seed_interval": "scoring.statistics",
    "to_adapter": "model.conversion",
    "trace": "tools.trace",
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
    from .errors import PrismeError
    from .hub.publish import push_to_hub
    from .model import PrismeAdapterConfig, PrismeConfig, PrismeForCausalLM
    from .model.conversion import from_adapter, to_adapter
    from .model.routers import Router, register_router
    from .scoring.statistics import paired_bootstrap, seed_interval
    from .study.fit import fit
    from .systems import SystemSpec, register_system
    from .tasks.exact_match import ExactMatch
    from .tasks.suite.builder import SuiteBuilder, load_suite
    from .tools.pipeline import pipeline
    from .tools.predict import predict
    from .tools.trace import trace


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__


# The command line loads torch only once a command needs it, so that `--help` is instant.
if "_prisme_entry" not in sys.modules:
    import_module(".runtime", __name__)
