"""The tables of `task_panel.py`, from its stored results.

python scripts/benchmarks/panel_table.py results/panel
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from prisme_hf.evaluation.statistics import crossed_interval
from prisme_hf.storage import read_json

LORA = ("lora-tuned", "none", 0)
FIVE_SHOT = ("five-shot", "none", 0)
DEFAULT = ("prisme", "value", 8)
CONDITIONS = {
    "frozen": ("frozen", "none", 0),
    "five examples": FIVE_SHOT,
    **{f"PRISME, budget {budget}": ("prisme", "uniform", budget) for budget in (1, 2, 4, 8)},
    "PRISME, controller": DEFAULT,
    "`linear-probe`": ("linear-probe", "none", 0),
    "`lora-tuned`": LORA,
}
DIFFERENCES = {
    "budget 1 minus LoRA": (("prisme", "uniform", 1), LORA),
    "controller minus LoRA": (DEFAULT, LORA),
    "controller minus five examples": (DEFAULT, FIVE_SHOT),
}
_NOTABLE_SHARE = 0.1  # of items that repeat a training wording, for the rest to be shown apart

Condition = tuple[str, str, int]


def read_tasks(folder: Path) -> dict[str, dict[str, Any]]:
    return {path.stem: read_json(path) for path in sorted(folder.glob("*.json"))}


def by_seed(task: dict[str, Any], split: str, condition: Condition) -> list[dict[str, Any]]:
    system, *dial = condition
    rows = (row for seed in task["systems"].get(system, ()) for row in seed["scores"])
    return [row for row in rows if [row["split"], row["router"], row["budget"]] == [split, *dial]]


def panel_tables(folder: Path) -> str:
    tasks = read_tasks(folder)
    harms = {f"`{name}`": own for name, task in tasks.items() if (own := _harms(task))}
    return "\n\n".join(markdown(columns) for columns in (score_columns(tasks), harms) if columns)


def score_columns(tasks: dict[str, dict[str, Any]]) -> dict[str, dict[str, str]]:
    scores = {}
    for name, task in tasks.items():
        for number, (split, marks) in enumerate(task["new_wording"].items()):
            is_new = digits_as_flags(marks)
            title = f"`{name}/{split}`" if number else f"`{name}`"
            scores[title] = _scores(task, split, np.ones_like(is_new))
            if _NOTABLE_SHARE <= 1 - is_new.mean() < 1:
                scores[f"{title}, new wordings"] = _scores(task, split, is_new)
    return scores


def _harms(task: dict[str, Any]) -> dict[str, str]:
    """The change in cross-entropy, as the mean over seeds."""
    column = {}
    for text, seeds in task.get("other_text", {}).items():
        frozen, forced, dialled = (
            fmean(seed[dial]["cross_entropy"] for seed in seeds) for dial in range(3)
        )
        actions = fmean(seed[2]["mean_actions"] for seed in seeds)
        column[f"{text}, budget 8"] = f"{forced / frozen - 1:+z.2%}"
        column[f"{text}, controller (actions)"] = f"{dialled / frozen - 1:+z.2%} ({actions:.2f})"
    return column


def _scores(task: dict[str, Any], split: str, items: NDArray[np.bool_]) -> dict[str, str]:
    correct = {
        condition: np.stack([digits_as_flags(row["correct"])[items] for row in rows])
        for condition in CONDITIONS.values()
        if (rows := by_seed(task, split, condition))
    }
    column = {"items": str(items.sum()), "PRISME's seeds": str(len(correct[DEFAULT]))}
    column |= {k: f"{100 * correct[c].mean():.1f}" for k, c in CONDITIONS.items() if c in correct}
    for name, (ours, theirs) in DIFFERENCES.items():
        if theirs in correct:
            column[name] = crossed_interval(correct[ours], correct[theirs]).format(100)
    if items.all():
        actions = fmean(row["mean_actions"] for row in by_seed(task, split, DEFAULT))
        column["controller's actions"] = f"{actions:.1f}"
        for name in ("frozen", "PRISME, controller", "`lora-tuned`"):
            if rows := by_seed(task, split, CONDITIONS[name]):
                column[f"answer loss: {name}"] = f"{fmean(row['loss'] for row in rows):.3f}"
    return column


def flags_as_digits(flags: Iterable[bool]) -> str:
    return "".join(str(int(flag)) for flag in flags)


def digits_as_flags(digits: str) -> NDArray[np.bool_]:
    return np.array([digit == "1" for digit in digits])


def with_range(correct: NDArray[np.bool_]) -> str:
    """The exact match of [seeds, items], and where seeds differ, the worst one's and the best's."""
    seeds = 100 * correct.mean(1)
    return f"{seeds.mean():.1f}" + f" ({min(seeds):.1f}–{max(seeds):.1f})" * bool(np.ptp(seeds))  # noqa: RUF001


def markdown(columns: dict[str, dict[str, str]], side: str = "right") -> str:
    names = dict.fromkeys(name for column in columns.values() for name in column)
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    sides = ["left", *[side] * len(columns)]
    return tabulate(rows, ["", *columns], "pipe", colalign=sides, disable_numparse=True)


if __name__ == "__main__":
    print(panel_tables(Path(sys.argv[1])))
