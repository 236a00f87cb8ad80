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
import panel_int8
import routes
import study_tables
from panel_table import (
    CONDITIONS,
    DEFAULT,
    LORA,
    by_seed,
    digits_as_flags,
    markdown,
    panel_tables,
    read_tasks,
    timed_costs,
)

from prisme_hf.report.comparisons import interval_of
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
    columns = {}
    for name, task in read_tasks(RESULTS / "panel").items():
        editor, lora = timed_costs(task)
        for number, split in enumerate(task["new_wording"]):
            columns[f"the same, {split}" if number else f"`{name}`"] = {
                "PRISME": exact_match(task, split, DEFAULT),
                "tuned LoRA": exact_match(task, split, LORA),
                "PRISME's cost of training, over LoRA's": "" if number else f"{editor / lora:.2f}",
            }
    return markdown(columns)


def long_answers() -> str:
    (task,) = read_tasks(RESULTS / "long").values()
    losses = {
        name: rows[0]["loss"]
        for name, condition in CONDITIONS.items()
        if (rows := by_seed(task, "dev", condition))
    }
    frozen = losses["frozen"]
    gains = {
        name: (frozen - loss) / (frozen - losses["`lora-tuned`"]) for name, loss in losses.items()
    }
    return markdown(
        {
            "answer loss": {name: f"{loss:.3f}" for name, loss in losses.items()},
            "share of LoRA's gain": {name: f"{gain:.0%}" for name, gain in gains.items()},
        }
    )


def on_a_lora() -> str:
    """The backbone of these fits is the merged LoRA, so it is their `frozen`."""
    columns = {}
    alone = read_tasks(RESULTS / "pythia")
    for name, task in read_tasks(RESULTS / "on-lora").items():
        for row in task["comparisons"]:
            if row["metric"] == "exact_match":
                columns[f"`{name}/{row['split']}`"] = {
                    "PRISME alone": exact_match(alone[name], row["split"], DEFAULT),
                    "LoRA alone": exact_match(task, row["split"], CONDITIONS["frozen"]),
                    "PRISME on the LoRA": exact_match(task, row["split"], DEFAULT),
                    "what PRISME adds": interval_of(row).format(100),
                }
    return markdown(columns)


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
    "panel harm": lambda: panel("panel")[1],
    "panel cost": lambda: panel("panel")[2],
    "pythia": lambda: panel("pythia")[0],
    "long answers": long_answers,
    "on a LoRA": on_a_lora,
    "few rows": lambda: panel("few-rows")[0],
    "demo": lambda: suite("demo"),
    "smollm2": lambda: suite("smollm2"),
    "ablations": lambda: ablations.table(RESULTS / "ablations"),
    "int8": lambda: panel_int8.table(RESULTS / "int8.json"),
    "routes": lambda: routes.table(RESULTS / "routes.json"),
}


def refreshed(text: str) -> str:
    return MARKED.sub(lambda mark: f"<!-- table: {mark[1]} -->\n{TABLES[mark[1]]()}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, refreshed(page.read_text()))
