"""The one exception that means: the input is wrong, and the message says how."""

from collections.abc import Iterable


class PrismeError(ValueError):
    """Bad input or a refused request. The command line prints it as one line."""


def unknown(what: str, name: object, choices: Iterable[object]) -> PrismeError:
    return PrismeError(f"unknown {what} {name!r}; choose from: {', '.join(map(str, choices))}")


class InterruptedRunError(PrismeError):
    """A signal stopped training, after a checkpoint."""


class DivergedError(PrismeError):
    """The training loss is no longer finite."""
