"""Figures as the manual shows them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from panel_table import markdown

from prisme_hf.storage import read_json

from . import Figures


def stored_table(folder: Path, names: Sequence[str]) -> str:
    stored = (read_json(folder / f"{name}.json")["figures"] for name in names)
    return table_of({label: figure for figures in stored for label, figure in figures.items()})


def table_of(figures: Figures) -> str:
    return markdown({"measured": {label: _measured(figure) for label, figure in figures.items()}})


def _measured(figure: dict[str, Any]) -> str:
    if "low" not in figure:
        return f"{figure['value']:,.4g}"
    digits = 2 if figure["value"] < 5 else 1
    value, low, high = (f"{figure[key]:.{digits}f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"
