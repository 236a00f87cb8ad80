"""Progress and messages, on standard error so that results can be piped."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from tqdm import tqdm

LOG_SECONDS = 30  # between updates of a bar, where it goes to a file


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt cannot move the cursor or recolour."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_first_rank():
        tqdm.write(printable_lines(message), sys.stderr)


@contextmanager
def silenced() -> Iterator[None]:
    with redirect_stderr(io.StringIO()):
        yield


def progress(label: str, things: Iterable[Any] | None = None, **options: Any) -> Any:
    """A tqdm bar, on the first rank only."""
    seconds = 0.5 if sys.stderr.isatty() else LOG_SECONDS
    return tqdm(
        things, label, mininterval=seconds, miniters=1, disable=not is_first_rank(), **options
    )
