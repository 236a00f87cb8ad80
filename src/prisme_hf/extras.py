"""Libraries that only some uses need, and that an extra installs."""

from importlib import import_module
from typing import Any

from .errors import PrismeError


def import_extra(module: str, extra: str, needed_by: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise PrismeError(
            f"{needed_by} needs the `{extra}` extra: pip install 'prisme-hf[{extra}]'"
        ) from None
