"""Options and printing that several commands share."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Config = Annotated[str, Argument(metavar="CONFIG", help="A preset, a YAML file or a run folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to override.")
]
ProtocolFolder = Annotated[
    Path | None, Option("--protocol", help="The protocol's folder; by default ./protocol.")
]
JsonFile = Annotated[Path | None, Option("--json", help="Write the results here too.")]

_PIPE_WIDTH = 160


def show(*things: Any) -> None:
    """Results, on standard output, once however many ranks there are."""
    from rich.console import Console

    if os.environ.get("RANK", "0") == "0":
        width = None if sys.stdout.isatty() else _PIPE_WIDTH
        console = Console(markup=False, highlight=False, emoji=False, width=width)
        for thing in things:
            console.print(thing, soft_wrap=isinstance(thing, str))


def whole_number(text: str | None) -> Any:
    """A number if it is one. Anything else goes on as it is, to be refused with the choices."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


def store_json(path: Path | None, content: dict[str, Any]) -> None:
    from ..ranks import on_first_rank
    from ..storage import write_json

    if path:
        on_first_rank(lambda: write_json(path, content))
