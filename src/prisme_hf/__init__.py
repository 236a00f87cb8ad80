"""PRISME: a dial for thinking on any frozen language model.

Importing this package registers the model with transformers' Auto classes, and the adapter with
PEFT. Its public names are those of `__all__`.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "ExactMatch": "evaluation.metric",
    "PrismeAdapterConfig": "model",
    "PrismeConfig": "model",
    "PrismeError": "errors",
    "PrismeForCausalLM": "model",
    "Router": "model.routers",
    "SuiteBuilder": "data.suite.builder",
    "fit": "study.fitting.run",
    "from_adapter": "model.conversion",
    "load_suite": "data.suite.builder",
    "paired_bootstrap": "evaluation.statistics",
    "push_to_hub": "study.publish",
    "register_router": "model.routers",
    "seed_interval": "evaluation.statistics",
    "to_adapter": "model.conversion",
    "trace": "study.trace",
}
__all__ = [
    "ExactMatch",
    "PrismeAdapterConfig",
    "PrismeConfig",
    "PrismeError",
    "PrismeForCausalLM",
    "Router",
    "SuiteBuilder",
    "fit",
    "from_adapter",
    "load_suite",
    "paired_bootstrap",
    "push_to_hub",
    "register_router",
    "seed_interval",
    "to_adapter",
    "trace",
]

if TYPE_CHECKING:
    from .data.suite.builder import SuiteBuilder, load_suite
    from .errors import PrismeError
    from .evaluation.metric import ExactMatch
    from .evaluation.statistics import paired_bootstrap, seed_interval
    from .model import PrismeAdapterConfig, PrismeConfig, PrismeForCausalLM
    from .model.conversion import from_adapter, to_adapter
    from .model.routers import Router, register_router
    from .study.fitting.run import fit
    from .study.publish import push_to_hub
    from .study.trace import trace


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__


# The command line loads torch only once a command needs it, so that `--help` is instant.
if "_prisme_entry" not in sys.modules:
    import_module(".model", __name__)
