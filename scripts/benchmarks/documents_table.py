"""The results of `documents.py`, by task and by length."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from string import digits
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from panel_table import DEFAULT, LORA, Condition, digits_as_flags, markdown, read_tasks, with_range


class Scores(NamedTuple):
    length: int  # as asked for
    tokens: float  # of the median text
    correct: NDArray[np.bool_]  # [seeds, items]


def dial_key(router: str, budget: int) -> str:
    return f"{router} {budget}"


def by_length(task: dict[str, Any], condition: Condition) -> list[Scores]:
    """From the shortest; none if the condition was not measured."""
    system, router, budget = condition
    key = dial_key(router, budget)
    lengths = task.get(system, {}).get("lengths", {})
    return [
        Scores(
            int(length),
            median(scores["tokens"]),
            np.stack([digits_as_flags(seed) for seed in scores["correct"][key]]),
        )
        for length, scores in sorted(lengths.items(), key=lambda pair: int(pair[0]))
    ]


def pooled(tasks: Sequence[dict[str, Any]], condition: Condition) -> list[Scores]:
    """At the lengths that all the tasks have. Each gives as many rows, so that they weigh alike."""
    measured = [{s.length: s for s in by_length(task, condition)} for task in tasks]
    together = []
    for length in sorted(set.intersection(*map(set, measured))):
        parts = [each[length] for each in measured]
        seeds, items = np.min([part.correct.shape for part in parts], axis=0)
        correct = np.hstack([part.correct[:seeds, :items] for part in parts])
        together.append(Scores(length, median(part.tokens for part in parts), correct))
    return together


def families(results: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """The tasks by name, grouped where only a last number differs, under titles like `box1, 3`."""
    grouped: dict[str, dict[str, dict[str, Any]]] = {}
    for name, task in read_tasks(results).items():
        grouped.setdefault(name.rstrip(digits), {})[name] = task
    return {
        stem + ", ".join(name.removeprefix(stem) for name in family): family
        for stem, family in grouped.items()
    }


def table(results: Path) -> str:
    groups = {}
    for title, family in families(results).items():
        groups |= {f"`{name}`": [task] for name, task in family.items()}
        if len(family) > 1:
            groups[f"mean of `{title}`"] = list(family.values())
    columns: dict[str, dict[str, str]] = {}
    for label, tasks in groups.items():
        for row, condition in {label: DEFAULT, f"{label}, tuned LoRA": LORA}.items():
            for length, _, correct in pooled(tasks, condition):
                column = columns.setdefault(f"{length:,}" if length else "as it is", {})
                column[row] = f"{with_range(correct)} on {correct.shape[1]}"
    return markdown(columns)
