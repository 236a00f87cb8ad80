"""Options that several commands share."""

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
    str | None, Option(help="Of a text file that is not Unicode or Western, such as cp1251.")
]
GroupBy = Annotated[
    str | None, Option(metavar="COLUMN", help="Break scores and actions down by this column.")
]
Dtype = Annotated[str | None, Option(help="Of the backbone: float32, bfloat16, int8 or int4.")]


def whole_number(text: str | None) -> Any:
    """A number if it is one. Anything else goes on as it is, to be refused with the choices."""
    return int(text) if text and text.removeprefix("-").isdecimal() else text
