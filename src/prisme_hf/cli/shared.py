"""What the commands share: options, and showing results once however many ranks there are."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .checks import spare_other_files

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
Metrics = Annotated[
    list[str] | None,
    Option("--metric", help="An `evaluate` metric, or FILE.py:FUNCTION. Repeat it for several."),
]
MaxNewTokens = Annotated[int | None, Option(min=1, max=100_000, help="The longest answer.")]
AnswerPattern = Annotated[
    str | None, Option(help="Finds the final answer: '####', 'boxed', or a regular expression.")
]
Column = Annotated[str | None, Option(help="Needed only if it has an unusual name.")]
PromptTemplate = Annotated[
    str | None,
    Option(
        help=r"Builds the prompt from columns, as in '{context}\n{question}'.",
        callback=lambda text: text and text.replace(r"\n", "\n"),  # a shell passes two characters
    ),
]
Encoding = Annotated[
    str | None, Option(help="Of text files that are not Unicode; Excel's usually need cp1252.")
]
OpenAnswers = Annotated[
    bool | None,
    Option(
        "--open-answers/--closed-answers",
        help="Write free text, even where the training answers are labels or spans of the prompt.",
    ),
]
GroupBy = Annotated[
    str | None, Option(metavar="COLUMN", help="Break scores and actions down by this column.")
]
Dtype = Annotated[str | None, Option(help="Of the backbone: float32, bfloat16, int8 or int4.")]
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
    from ..terminal import say

    if path:
        on_first_rank(lambda: write_json(path, content))
        say(f"wrote {path}")
