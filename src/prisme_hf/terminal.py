"""Messages and progress bars, on standard error so that results can be piped.

Both follow the level of the logger `prisme_hf`, which starts at INFO.
"""

import io
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 30  # between updates of a bar, where it goes to a file

_LIBRARY = logging.getLogger(__package__)
_ON_PROGRESS: ContextVar[Callable[[str], None] | None] = ContextVar("on_progress", default=None)


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt cannot move the cursor or recolour."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank():
            tqdm.write(printable_lines(self.format(record)), sys.stderr)


def start_logging() -> None:
    """As in transformers, the library's logger has a handler of its own, and does not propagate."""
    _LIBRARY.addHandler(_AboveTheBars())
    _LIBRARY.setLevel(_LIBRARY.level or logging.INFO)
    _LIBRARY.propagate = False


@contextmanager
def silenced() -> Iterator[None]:
    level = _LIBRARY.level
    _LIBRARY.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _LIBRARY.setLevel(level)


def progress(label: str, things: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar, on the first rank only."""
    is_shown = is_first_rank() and _LIBRARY.isEnabledFor(logging.INFO)
    options |= {"miniters": 1, "disable": not is_shown}
    if _ON_PROGRESS.get():
        return _Redirected(things, label, file=io.StringIO(), mininterval=0.5, **options)
    return tqdm(things, label, mininterval=0.5 if sys.stderr.isatty() else LOG_SECONDS, **options)


@contextmanager
def redirecting_progress(report: Callable[[str], None]) -> Iterator[None]:
    """In place of drawing itself, each new bar calls `report` with its postfix."""
    token = _ON_PROGRESS.set(report)
    try:
        yield
    finally:
        _ON_PROGRESS.reset(token)


class _Redirected(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if report := _ON_PROGRESS.get():
            report(self.postfix or "")
