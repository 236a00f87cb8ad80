"""Rewrites the manual's tables from `results/`. A test fails while any of them is out of date.

python scripts/benchmarks/manual.py

A table's place in a page is marked by a comment on the line before it: <!-- table: NAME -->.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import ablations
import numpy as np
import study_tables
from measures import NAMES
from measures.tables import stored_table
from panel_table import (
    CONDITIONS,
    DEFAULT,
    by_seed,
    digits_as_flags,
    markdown,
    panel_tables,
    read_tasks,
)

from prisme_hf.storage import read_json, write_text

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKED = re.compile(r"<!-- table: (.+) -->\n(?:\|.*\n)*")


@cache
def panel(name: str) -> list[str]:
    """Its tables of scores, of harm and of cost."""
    return panel_tables(RESULTS / name).split("\n\n")


def exact_match(task: dict[str, Any], split: str, condition: tuple[str, str, int]) -> str:
    seeds = by_seed(task, split, condition)
    return f"{100 * fmean(digits_as_flags(seed['correct']).mean() for seed in seeds):.1f}"


def headline() -> str:
    columns: dict[str, dict[str, str]] = {}
    names = {"PRISME, budget 1": "1 action", "PRISME, controller": "controller"}
    names |= {"`lora-tuned`": "tuned LoRA"}
    for name, task in read_tasks(RESULTS / "panel").items():
        for number, split in enumerate(task["new_wording"]):
            row = f"`{name}/{split}`" if number else f"`{name}`"
            for condition, title in names.items():
                is_run = by_seed(task, split, CONDITIONS[condition])
                cell = exact_match(task, split, CONDITIONS[condition]) if is_run else "not run"
                columns.setdefault(title, {})[row] = cell
    return markdown(columns)


def by_hops() -> str:
    """The controller's exact match, and its actions for a token."""
    columns: dict[str, dict[str, str]] = {}
    for name, task in read_tasks(RESULTS / "panel").items():
        for split, digits in task["hops"].items():
            hops, seeds = np.array(list(digits)), by_seed(task, split, DEFAULT)
            right, actions = (
                np.array([list(map(int, s[key])) for s in seeds]) for key in ("correct", "actions")
            )
            for count in np.unique(hops):
                items = hops == count
                cell = f"{100 * right[:, items].mean():.0f} ({actions[:, items].mean():.1f})"
                columns.setdefault(str(count), {})[f"`{name}`"] = cell
    return markdown(dict(sorted(columns.items())))


def suite(name: str) -> str:
    """One seed's scores by regime: the budgets of `uniform`, and each adaptive router."""
    results = read_json(RESULTS / name / "results.json")
    columns = {
        split.removeprefix("dev_"): {"best guess": f"{100 * fmean(guesses.values()):.1f}"}
        for split, guesses in results["guesses"].items()
    }
    columns["actions"] = {}
    for row in results["rows"]:
        if row["router"] == "none":
            label = f"`{row['system']}`"
        elif row["router"] == "uniform" and row["budget"]:
            label = f"PRISME, budget {row['budget']}"
        elif row["router"] in ("entropy", "norm", "value"):
            label = f"PRISME, `{row['router']}`"
        else:
            continue
        if row["split"] in results["guesses"]:
            columns[row["split"].removeprefix("dev_")][label] = f"{100 * row['exact_match']:.1f}"
        if row["split"] == "dev_iid" and row["budget"]:
            columns["actions"][label] = f"{row['mean_actions']:.2f}"
    return markdown(columns)


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    **{
        f"{study} {table.__name__}": partial(table, RESULTS / study)
        for study in ("replication", "cpu")
        for table in study_tables.TABLES
    },
    "panel scores": lambda: panel("panel")[0],
    "by hops": by_hops,
    "panel harm": lambda: panel("panel")[1],
    "panel cost": lambda: panel("panel")[2],
    "few rows": lambda: panel("few-rows")[0],
    "demo": lambda: suite("demo"),
    "ablations": lambda: ablations.table(RESULTS / "ablations"),
    **{
        f"performance {name}": partial(stored_table, RESULTS / "performance" / f"{name}.json")
        for name in NAMES
    },
}


def refreshed(text: str) -> str:
    return MARKED.sub(lambda mark: f"<!-- table: {mark[1]} -->\n{TABLES[mark[1]]()}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, refreshed(page.read_text()))
