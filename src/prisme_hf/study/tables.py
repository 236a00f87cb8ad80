"""A table of text, and its forms for the terminal, Markdown and LaTeX. Cells stay text in all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.table
from rich import box
from rich.text import Text

from ..terminal import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1  # the rest hold numbers, and align right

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
        def line(cells: Sequence[str]) -> str:
            escaped = (re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", printable(cell)) for cell in cells)
            return f"| {' | '.join(escaped)} |"

        rule = (
            "|" + " --- |" * self.text_columns + " ---: |" * (len(self.columns) - self.text_columns)
        )
        lines = [f"## {self.title}", "", line(self.columns), rule, *map(line, self.rows)]
        return "\n".join([*lines, "", self.note]).rstrip() + "\n"

    def latex(self) -> str:
        def escape(text: str) -> str:
            return "".join(_LATEX.get(character, character) for character in printable(text))

        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(escape, cells)) + r" \\"

        alignment = "l" * self.text_columns + "r" * (len(self.columns) - self.text_columns)
        caption = escape(f"{self.title}. {self.note}".strip())
        body = [r"\toprule", line(self.columns), r"\midrule", *map(line, self.rows), r"\bottomrule"]
        tabular = [rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"]
        return "\n".join(
            [r"\begin{table}", rf"\caption{{{caption}}}", *tabular, r"\end{table}", ""]
        )


def percent(share: float | None) -> str:
    return number(None if share is None else 100 * share, 1)


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None or value != value else f"{value:,.{digits}f}"


def scores_table(title: str, rows: Sequence[Mapping[str, Any]], note: str = "") -> Table:
    """Rows of results, one line each."""
    by_split = len({row["split"] for row in rows}) > 1
    cells = [
        [
            *[row["split"]] * by_split,
            row["system"],
            *(("-", "-") if row["router"] == "none" else (row["router"], str(row["budget"]))),
            percent(row["exact_match"]),
            number(row["loss"], 3),
            number(row.get("mean_actions")),
            percent(row.get("cut_short")),
        ]
        for row in rows
    ]
    columns = [
        *["split"] * by_split,
        "system",
        "router",
        "budget",
        "exact match %",
        "answer loss",
        "actions",
        "cut short %",
    ]
    return Table(f"{title} ({rows[0]['items']:,} items)", columns, cells, note, 2 + by_split)


def bench_table(measured: Mapping[str, Any]) -> Table:
    rows = [
        [
            row["path"],
            row["system"]
            + ("" if row["router"] == "none" else f" {row['router']} {row['budget']}"),
            number(row["ms_per_token"]),
            f"{row['ratio']:.3f} [{number(row['ratio_low'], 3)}, {number(row['ratio_high'], 3)}]",
            number(row["mean_actions"], 1),
            number(row["operations"] / 1e6, 1),
            number(row.get("prefill_ms"), 0),
            number(row.get("batch32_tokens_per_second"), 0),
            number(row.get("peak_memory_mb"), 0),
        ]
        for row in measured["rows"]
    ]
    columns = [
        "path",
        "system",
        "ms/token",
        "ratio",
        "actions",
        "MFLOP",
        "prefill ms",
        "tokens/s at 32",
        "peak MB",
    ]
    note = (
        "Medians over prompts at batch 1, with 95 % intervals. A ratio is to the backbone on the "
        f"same path. Prefill reads {measured['prefill_tokens']} tokens. {measured['hardware']}."
    )
    return Table(f"Decoding, {measured['weights']} weights", columns, rows, note, text_columns=2)
