"""The systems that a study compares. Importing their modules registers them."""

from . import baselines, prisme
from .registry import SystemSpec, register_system

__all__ = ["SystemSpec", "baselines", "prisme", "register_system"]
