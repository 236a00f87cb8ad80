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
import documents
import length_costs
import numpy as np
import panel_cost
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
STUDIES = {
    "demo": [study_tables.scores],
    "cpu": [
        study_tables.verdicts,
        study_tables.routing,
        study_tables.scores,
        study_tables.language,
    ],
    "replication": [study_tables.verdicts, study_tables.meetings, study_tables.routing],
    "replication-2": [
        study_tables.verdicts,
        study_tables.meetings,
        study_tables.routing,
        study_tables.scores,
        study_tables.families,
        study_tables.deep_problems,
    ],
}
DIALS = {"PRISME, budget 1": "1 action", "PRISME, controller": "controller"}
BUDGETS = {f"PRISME, budget {n}": f"{n} action{'s' * (n > 1)}" for n in (1, 2, 4, 8)}
MARKED = re.compile(r"<!-- table: (.+) -->\n(?:\|.*\n)*")


@cache
def panel(name: str) -> list[str]:
    """Its tables of scores and of harm."""
    return panel_tables(RESULTS / name).split("\n\n")


def exact_match(task: dict[str, Any], split: str, condition: tuple[str, str, int]) -> str:
    seeds = by_seed(task, split, condition)
    return f"{100 * fmean(digits_as_flags(seed['correct']).mean() for seed in seeds):.1f}"


def headline(folder: str, names: dict[str, str]) -> str:
    """`names` has a column's title for each condition."""
    columns: dict[str, dict[str, str]] = {}
    for name, task in read_tasks(RESULTS / folder).items():
        for number, split in enumerate(task["new_wording"]):
            row = f"`{name}/{split}`" if number else f"`{name}`"
            for condition, title in names.items():
                is_run = by_seed(task, split, CONDITIONS[condition])
                cell = exact_match(task, split, CONDITIONS[condition]) if is_run else "not run"
                columns.setdefault(title, {})[row] = cell
    return markdown(columns)


def by_hops(folder: str) -> str:
    """The controller's exact match, and its actions for a token."""
    columns: dict[str, dict[str, str]] = {}
    for name, task in read_tasks(RESULTS / folder).items():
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


def chains_cost() -> str:
    """Core-seconds of each stage."""
    rows = {"the backbone's states": ["states"], "drills": ["drills", "discarded-marks"]}
    rows |= {"the marks": ["marks"], "all else": ["B", "settling", "C", "D"]}
    columns = {}
    for name, task in read_tasks(RESULTS / "chains").items():
        stages = task["systems"]["prisme"][0]["stages"]
        columns[f"`{name}`"] = {
            row: f"{sum(stages[key]['core_seconds'] for key in keys if key in stages):,.0f}"
            for row, keys in rows.items()
        } | {"drills kept": "yes" if stages["drills"]["kept"] else "no"}
    return markdown(columns)


def long_answers() -> str:
    task = read_json(RESULTS / "long" / "gsm8k.json")
    (split,) = task["new_wording"]
    losses = {
        name: fmean(row["loss"] for row in rows)
        for name, condition in CONDITIONS.items()
        if (rows := by_seed(task, split, condition))
    }
    gains = {name: losses["frozen"] - loss for name, loss in losses.items()}
    return markdown(
        {
            "loss for a token": {name: f"{loss:.3f}" for name, loss in losses.items()},
            "share of LoRA's gain": {
                name: f"{gain / gains['`lora-tuned`']:.0%}" for name, gain in gains.items()
            },
        }
    )


def against(scores: dict[str, float]) -> str:
    return f"{100 * scores['difference']:+.1f} ± {100 * scores['standard_error']:.1f}"


def conversations() -> str:
    gate, turns = (
        read_json(RESULTS / "defaults" / f"{name}-600.json")["scores"]
        for name in ("other-requests", "later-turns")
    )
    cells = {
        f"unrelated requests unchanged, {name}": f"{100 * each['unchanged'] / each['requests']:.1f}"
        for name, each in gate["unrelated"].items()
    }
    for name, each in gate["task"].items():
        cells[f"the task, {name}"] = f"{100 * each['exact_match']:.1f}"
        cells[f"the task, {name}: change that the gate makes"] = against(each)
    del turns["first turn"]
    cells |= {f"change {name}": against(each) for name, each in turns.items()}
    return markdown({"%": cells})


def labels() -> str:
    columns = {}
    for rows in (600, 2000):
        scores = read_json(RESULTS / "defaults" / f"labels-{rows}.json")["scores"]
        columns[f"{rows:,} rows"] = {
            "PRISME": f"{100 * scores['prisme']:.1f}",
            "`linear-probe`": f"{100 * scores['linear_probe']:.1f}",
            "TF-IDF": f"{100 * scores['tf_idf']['exact_match']:.1f}",
        } | {f"change with the ending: {end}": against(s) for end, s in scores["endings"].items()}
    return markdown(columns)


TABLES: dict[str, Callable[[], str]] = {
    "headline": partial(headline, "panel", DIALS | {"`lora-tuned`": "tuned LoRA"}),
    "pythia": partial(headline, "pythia", {"frozen": "frozen"} | DIALS),
    **{
        f"{study} {table.__name__}": partial(table, RESULTS / study)
        for study, tables in STUDIES.items()
        for table in tables
    },
    "chains": partial(headline, "chains", {"frozen": "frozen"} | BUDGETS | DIALS),
    "chains headline": partial(headline, "chains", {"frozen": "frozen"} | DIALS),
    "chains by hops": partial(by_hops, "chains"),
    "chains cost": chains_cost,
    "documents": partial(documents.table, RESULTS / "documents"),
    "length costs": partial(length_costs.table, RESULTS / "length-costs.json"),
    "panel scores": lambda: panel("panel")[0],
    "by hops": partial(by_hops, "panel"),
    "panel harm": lambda: panel("panel")[1],
    "panel cost": lambda: panel_cost.table(RESULTS / "panel"),
    "few rows": lambda: panel("few-rows")[0],
    "few rows cost": lambda: panel_cost.table(RESULTS / "few-rows"),
    "long answers": long_answers,
    "conversations": conversations,
    "labels": labels,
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
