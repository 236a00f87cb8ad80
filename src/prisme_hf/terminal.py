"""Progress and messages, on standard error so that results can be piped."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")

LOG_LINE_SECONDS = 30

# Markup is off because messages quote users' text.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt cannot move the cursor or recolour."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _is_first_rank():
        console.print("\n".join(map(printable, message.split("\n"))))


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yield `advance(detail)`. A terminal gets a bar; a log file gets a line now and then."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        refresh_per_second=2,
        disable=not (console.is_terminal and _is_first_rank()),
    )
    task = bar.add_task(label, total=total, completed=done, detail="")
    count, started = done, time.monotonic()
    logged = started

    def advance(detail: str) -> None:
        nonlocal count, logged
        count += 1
        bar.update(task, completed=count, detail=detail)
        now = time.monotonic()
        if bar.disable and (count == total or now - logged > LOG_LINE_SECONDS):
            logged, amount = now, str(count)
            if total:
                left = (now - started) / (count - done) * (total - count)
                amount = f"[{'#' * (20 * count // total):<20}] {count}/{total}, {left:.0f} s left"
            say(f"{label} {amount}  {detail}")

    with bar:
        yield advance


def track(things: Sequence[T], label: str) -> Iterator[T]:
    with progress(label, len(things)) as advance:
        for thing in things:
            yield thing
            advance("")
