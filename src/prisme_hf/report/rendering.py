"""Tables for the terminal, Markdown and LaTeX, and HTML pages. A user's text stays text in all."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from jinja2 import Environment, PackageLoader, StrictUndefined
from rich import box
from rich.text import Text
from tabulate import LATEX_ESCAPE_RULES, tabulate

from ..terminal import printable, printable_lines

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # the rest hold numbers, and align right

    @classmethod
    def of(
        cls, title: str, lines: Sequence[Mapping[str, str]], note: str = "", text_columns: int = 1
    ) -> "Table":
        """From each line's cells, by column."""
        columns = list(dict.fromkeys(column for line in lines for column in line))
        rows = [[line.get(column, NOTHING) for column in columns] for line in lines]
        return cls(title, columns, rows, note, text_columns)

    def __rich__(self) -> rich.table.Table:
        table = rich.table.Table(
            title=Text(self.title), caption=Text(self.note), box=box.SIMPLE_HEAD, pad_edge=False
        )
        table.title_justify = table.caption_justify = "left"
        for number, name in enumerate(self.columns):
            side = "left" if number < self.text_columns else "right"
            table.add_column(Text(printable(name)), justify=side, overflow="fold")  # type: ignore[arg-type]
        for row in self.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        return table

    def markdown(self) -> str:
        def escaped(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(text))

        return (
            f"## {self.title}\n\n{self._tabulated('pipe', escaped)}\n\n{self.note}".strip() + "\n"
        )

    def latex(self) -> str:
        caption = f"{self.title}. {self.note}".strip().translate(str.maketrans(LATEX_ESCAPE_RULES))
        body = self._tabulated("latex_booktabs", printable)
        return f"\\begin{{table}}\n\\caption{{{caption}}}\n{body}\n\\end{{table}}\n"

    def _tabulated(self, style: str, clean: Callable[[str], str]) -> str:
        sides = ["left" if n < self.text_columns else "right" for n in range(len(self.columns))]
        cells = [list(map(clean, row)) for row in self.rows]
        header = list(map(clean, self.columns))
        return tabulate(cells, header, style, colalign=sides, disable_numparse=True)


def percent(share: float | None, low: float | None = None, high: float | None = None) -> str:
    """With its interval, if it is given one."""
    shown = number(None if share is None else 100 * share, 1)
    return shown if low is None else f"{shown} [{percent(low)}, {percent(high)}]"


def number(value: float | None, digits: int = 2) -> str:
    return NOTHING if value is None or value != value else f"{value:,.{digits}f}"


def render(template: str, **values: Any) -> str:
    """A self-contained HTML page. Everything put into it is escaped."""
    environment = Environment(
        finalize=lambda value: printable_lines(value) if type(value) is str else value,
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(**values)
