"""Figures as the manual shows them, each beside its target."""

from pathlib import Path
from typing import Any

from panel_table import markdown

from prisme_hf.storage import read_json

from . import Figures


def stored_table(path: Path) -> str:
    if not path.exists():
        return markdown({"measured": {f"`--only {path.stem}`": "not yet"}})
    return table_of(read_json(path)["figures"])


def table_of(figures: Figures) -> str:
    columns: dict[str, dict[str, str]] = {"measured": {}, "target": {}, "met": {}}
    for label, figure in figures.items():
        columns["measured"][label] = _measured(figure)
        for key, sign in (("at_most", "≤"), ("at_least", "≥")):
            if key in figure:
                columns["target"][label] = f"{sign} {figure[key]:g}"
                columns["met"][label] = verdict(figure)
    return markdown({title: cells for title, cells in columns.items() if cells})


def verdict(figure: dict[str, Any]) -> str:
    """By the whole interval, where there is one."""
    ends = (figure.get(end, figure["value"]) for end in ("low", "high"))
    met = [figure.get("at_least", end) <= end <= figure.get("at_most", end) for end in ends]
    return "yes" if all(met) else "undecided" if any(met) else "no"


def _measured(figure: dict[str, Any]) -> str:
    """A figure that was kept with fewer digits is shown with those."""
    if "low" not in figure:
        return f"{figure['value']:,.4g}"
    digits = 3 if figure["value"] < 2 else 1
    value, low, high = (f"{figure[key]:.{digits}f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"
