"""The systems that a study compares. Each module here that defines one registers it."""

import pkgutil
from importlib import import_module

from .registry import register_system
from .spec import SystemSpec

__all__ = ["SystemSpec", "register_system"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f".{_module.name}", __name__)
