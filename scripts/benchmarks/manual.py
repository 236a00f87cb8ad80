"""Rewrites the manual's tables from `results/`. A test fails while any of them is out of date.

python scripts/benchmarks/manual.py

A table's place in a page is marked by a comment on the line before it: <!-- table: NAME -->.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import ablations
import documents_table
import evidence
import fit_cost
import length_costs
import numpy as np
import panel_cost
import panel_int8
import study_tables
from measures.tables import stored_table
from panel_table import (
    CONDITIONS,
    DEFAULT,
    LORA,
    by_seed,
    digits_as_flags,
    markdown,
    read_tasks,
    score_columns,
    with_range,
)

from prisme_hf.api.fit import OPTIONS
from prisme_hf.evaluation.statistics import crossed_interval
from prisme_hf.storage import read_json, write_text

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results"
PAGES = [ROOT / "README.md", RESULTS / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDIES = {
    "demo": [study_tables.scores],
    "replication": [study_tables.verdicts],
    "replication-2": [study_tables.verdicts, study_tables.meetings, study_tables.deep_problems],
}
PERFORMANCE = [
    "llama_cpp llama_server restart",
    "decoding adapters prompts",
    "attention",
    "trainer corpus sharding",
]
ONE_ACTION, CONTROLLER, TUNED_LORA = "PRISME, budget 1", "PRISME, controller", "`lora-tuned`"
BUDGETS = {f"PRISME, budget {n}": f"{n} action{'s' * (n > 1)}" for n in (1, 2, 4, 8)}
# Of the columns, by the names in `panel_table.py`.
TITLES = BUDGETS | {
    "frozen": "frozen",
    CONTROLLER: "controller",
    "controller's actions": "its actions",
    "`linear-probe`": "linear probe",
    TUNED_LORA: "tuned LoRA",
    "controller minus LoRA": "controller minus LoRA",
}
SPANS = {
    TITLES[name]: CONDITIONS[name]
    for name in ("frozen", ONE_ACTION, "PRISME, budget 4", CONTROLLER, TUNED_LORA)
}
MARKED = re.compile(r"<!-- table: (.+) -->\n(?:\|.*\n)*")


def exact_match(task: dict[str, Any], split: str, condition: tuple[str, str, int]) -> str:
    seeds = by_seed(task, split, condition)
    return f"{100 * fmean(digits_as_flags(seed['correct']).mean() for seed in seeds):.1f}"


def _splits_in(folder: str) -> Iterator[tuple[str, dict[str, Any], str]]:
    """A label, the task's results and a split. A task's first split goes by the task's name."""
    for name, task in read_tasks(RESULTS / folder).items():
        for number, split in enumerate(task["new_wording"]):
            yield f"`{name}/{split}`" if number else f"`{name}`", task, split


def headline(folder: str, conditions: list[str]) -> str:
    columns: dict[str, dict[str, str]] = {}
    for label, task, split in _splits_in(folder):
        for condition in conditions:
            is_run = by_seed(task, split, CONDITIONS[condition])
            cell = exact_match(task, split, CONDITIONS[condition]) if is_run else ""
            columns.setdefault(TITLES[condition], {})[label] = cell
    return markdown(columns)


def chains(conditions: list[str], has_depths: bool = False) -> str:
    """On the test splits. The controller's scores have their range over seeds."""
    columns: dict[str, dict[str, str]] = {}
    for label, task, split in _splits_in("chains"):
        seeds = by_seed(task, split, DEFAULT)
        correct = np.stack([digits_as_flags(seed["correct"]) for seed in seeds])
        cells = {"rows": str(correct.shape[1])}
        cells |= {TITLES[each]: exact_match(task, split, CONDITIONS[each]) for each in conditions}
        cells["controller"] = with_range(correct)
        if has_depths:
            cells["its actions"] = f"{fmean(seed['mean_actions'] for seed in seeds):.1f}"
            cells["its deepest rows"] = _deepest(correct, task["hops"].get(split, ""))
        for title, cell in cells.items():
            columns.setdefault(title, {})[label] = cell
    return markdown(columns)


def _deepest(correct: np.ndarray, hops: str) -> str:
    if len(set(hops)) < 2:
        return ""
    is_deepest = np.array(list(hops)) == max(hops)
    return f"{100 * correct[:, is_deepest].mean():.1f} at {max(hops)} hops"


def against_lora() -> str:
    """With tasks as rows, and the paired interval of the controller's lead."""
    names = ["frozen", ONE_ACTION, "PRISME, budget 8", CONTROLLER, "controller's actions"]
    names += [TUNED_LORA, "controller minus LoRA"]
    scores = score_columns(read_tasks(RESULTS / "panel"))
    return markdown(
        {TITLES[name]: {task: own.get(name, "") for task, own in scores.items()} for name in names}
    )


def real_text() -> str:
    """F1 on the tasks whose answers are spans, and on their bridge questions alone."""
    columns: dict[str, dict[str, str]] = {}
    for label, task, split in _span_splits():
        items = {label: np.ones(len(task["new_wording"][split]), bool)}
        if "1" in (bridges := task["bridges"].get(split, "")):
            items[f"{label}: {bridges.count('1')} bridge questions"] = digits_as_flags(bridges) > 0
        for row, is_counted in items.items():
            f1 = {title: _f1(task, split, each)[:, is_counted] for title, each in SPANS.items()}
            cells = {title: f"{each.mean():.1f}" for title, each in f1.items() if len(each)}
            if len(lora := f1["tuned LoRA"]):
                lead = crossed_interval(f1["controller"] / 100, lora / 100)
                cells["controller minus LoRA"] = lead.format(100)
            for title in (*SPANS, "controller minus LoRA"):
                columns.setdefault(title, {})[row] = cells.get(title, "")
    return markdown(columns)


def real_text_confidence() -> str:
    columns: dict[str, dict[str, str]] = {}
    for label, task, split in _span_splits():
        ours = by_seed(task, split, DEFAULT)
        cells = {
            "exact match": exact_match(task, split, DEFAULT),
            "tuned LoRA's": exact_match(task, split, LORA) if by_seed(task, split, LORA) else "",
            "calibration error": f"{fmean(seed['calibration_error'] for seed in ours):.2f}",
            "by chance": f"{fmean(seed['error_by_chance'] for seed in ours):.2f}",
        }
        for title, cell in cells.items():
            columns.setdefault(title, {})[label] = cell
    return markdown(columns)


def _span_splits() -> Iterator[tuple[str, dict[str, Any], str]]:
    """A label, the task's results and a split: from few rows, from all, and on top of a LoRA."""
    for folder, remark in {"few-rows": "", "real-text": "", "on-lora": ", on its LoRA"}.items():
        for label, task, split in _splits_in(folder):
            rows = task["systems"]["prisme"][0]["training_rows"]
            yield f"{label}, {rows:,} rows{remark}", task, split


def _f1(task: dict[str, Any], split: str, condition: tuple[str, str, int]) -> np.ndarray:
    """[seeds, items], with no seed if it was not measured."""
    seeds = [seed["f1"].split() for seed in by_seed(task, split, condition) if "f1" in seed]
    return np.array(seeds, float).reshape(-1, len(task["new_wording"][split]))


def fit_options() -> str:
    columns = {"in Python": {}, "": {}}
    for name, option in OPTIONS.items():
        flag = "`" + (option.flag or "--" + name.replace("_", "-")) + "`"
        columns["in Python"][flag] = f"`{name}`"
        columns[""][flag] = option.help
    return markdown(columns, side="left")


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
    "headline": partial(headline, "panel", [ONE_ACTION, CONTROLLER, "`linear-probe`", TUNED_LORA]),
    "panel": against_lora,
    "panel cost": partial(panel_cost.table, RESULTS / "panel"),
    "chains headline": partial(chains, [ONE_ACTION]),
    "chains": partial(chains, ["frozen", *BUDGETS], has_depths=True),
    "chains in development": partial(headline, "chains-dev", ["frozen", *BUDGETS, CONTROLLER]),
    "real text": real_text,
    "real text confidence": real_text_confidence,
    "documents": partial(documents_table.table, RESULTS / "documents"),
    "length costs": partial(length_costs.table, RESULTS / "length-costs.json"),
    "evidence": partial(evidence.table, RESULTS / "evidence"),
    "fit cost": partial(fit_cost.table, RESULTS / "fit-cost"),
    "fit options": fit_options,
    "int8": partial(panel_int8.table, RESULTS / "int8.json"),
    "long answers": long_answers,
    "conversations": conversations,
    "labels": labels,
    "ablations": partial(ablations.table, RESULTS / "ablations"),
    **{
        f"{study} {table.__name__}": partial(table, RESULTS / study)
        for study, tables in STUDIES.items()
        for table in tables
    },
    **{
        f"performance {names}": partial(stored_table, RESULTS / "performance", names.split())
        for names in PERFORMANCE
    },
}


def refreshed(text: str) -> str:
    return MARKED.sub(lambda mark: f"<!-- table: {mark[1]} -->\n{TABLES[mark[1]]()}\n", text)


if __name__ == "__main__":
    for page in PAGES:
        write_text(page, refreshed(page.read_text()))
