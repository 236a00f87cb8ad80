"""What the commands share: options, and showing results once however many ranks there are."""

import logging
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .checks import spare_other_files
from .flags import flag

logger = logging.getLogger(__name__)

Config = Annotated[str, Argument(metavar="CONFIG", help="A preset, a YAML file or a run folder.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to override.")
]
ProtocolFolder = Annotated[
    Path | None, Option("--protocol", help="The protocol's folder; by default ./protocol.")
]
JsonFile = Annotated[
    Path | None, Option("--json", help="Write the results here too.", callback=spare_other_files)
]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", help="A Python file that registers systems or routers.")
]
Metrics = Annotated[list[str] | None, flag("metrics")]
MaxNewTokens = Annotated[int | None, flag("max_new_tokens")]
AnswerPattern = Annotated[str | None, flag("answer_pattern")]
Column = Annotated[str | None, flag("prompt_column")]
PromptTemplate = Annotated[str | None, flag("prompt_template")]
Encoding = Annotated[str | None, flag("encoding")]
OpenAnswers = Annotated[bool | None, flag("open_answers")]
GroupBy = Annotated[str | None, flag("group_by")]
Dtype = Annotated[str | None, flag("dtype")]
_PIPE_WIDTH = 160


def whole_number(text: str | None) -> Any:
    """A number if it is one. Anything else goes on as it is, to be refused with the choices."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text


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

    if path:
        on_first_rank(lambda: write_json(path, content))
        logger.info(f"wrote {path}")
