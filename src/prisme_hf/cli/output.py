"""Results, on standard output and in files, once however many ranks there are."""

import sys
from pathlib import Path
from typing import Any

_PIPE_WIDTH = 160


def show(*things: Any) -> None:
    from rich.console import Console

    from ..terminal import is_first_rank

    if is_first_rank():
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        # Markup is off because results quote users' text.
        console = Console(markup=False, highlight=False, emoji=False, width=width)
        for thing in things:
            console.print(thing, soft_wrap=isinstance(thing, str))


def store_json(path: Path | None, content: dict[str, Any]) -> None:
    from ..ranks import on_first_rank
    from ..storage import write_json
    from ..terminal import say

    if path:
        on_first_rank(lambda: write_json(path, content))
        say(f"wrote {path}")
