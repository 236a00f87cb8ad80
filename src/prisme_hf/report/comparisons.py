"""PRISME against each other system on a user's task: paired differences, and their table."""

from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from ..evaluation.prediction import SPAN_SCORES
from ..evaluation.statistics import Interval
from ..methods.registry import SUBJECT
from ..tasks.metrics import span_scores, token_f1
from .rendering import Table
from .scores import BY_ITEM, Condition, Scores

INTERVALS = (
    "Intervals are 95 %, and cover both the sampling of items and the seeds. For a system with one "
    "seed they cannot cover its own training noise."
)
_SHARES = ("exact_match", "token_f1", *SPAN_SCORES)  # shown in points


def compare(scores: Scores) -> list[dict[str, Any]]:
    """Each of PRISME's dials minus each other system, at the same dial if it has one."""
    frame = scores.predictions
    texts = frame[["prediction", "answer"]].fillna("").to_numpy()
    is_asked = frame["answer"].notna()  # plain text has only a loss
    frame = frame.assign(
        exact_match=frame["correct"].where(is_asked),
        token_f1=np.where(is_asked, [token_f1(*pair) for pair in texts], np.nan),
    )
    if scores.has_spans:
        triples = zip(*texts.T, frame["aliases"], strict=True)
        frame[list(SPAN_SCORES)] = [
            span_scores(said, [right, *more]) for said, right, more in triples
        ]
    scores = replace(scores, predictions=frame)
    columns = [*frame.filter(_SHARES), "loss", *frame.filter(regex=f"^{BY_ITEM}")]
    return [
        ours._asdict()
        | {"against": theirs.system, "split": split, "metric": column.removeprefix(BY_ITEM)}
        | asdict(interval)
        for split in scores.splits
        for ours in scores.attainable(SUBJECT)
        for theirs in scores.conditions
        if theirs.system != SUBJECT and (theirs.router == "none" or theirs[1:] == ours[1:])
        for column in columns
        if (interval := scores.crossed_difference(ours, theirs, column, [split]))
    ]


def at_default_dial(scores: Scores, comparisons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in comparisons if Condition.of(row) == scores.after]


def leading(comparisons: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each rival, the first split's first metric: exact match, or the loss of plain text."""
    firsts: dict[str, dict[str, Any]] = {}
    for row in comparisons:
        firsts.setdefault(row["against"], row)
    return firsts


def interval_of(row: dict[str, Any]) -> Interval:
    return Interval(**{field.name: row[field.name] for field in fields(Interval)})


def difference_table(comparisons: list[dict[str, Any]]) -> Table:
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in comparisons:
        names = {"split": row["split"], "minus": row["against"]}
        line = lines.setdefault((row["split"], row["against"]), names)
        line[row["metric"].replace("_", " ")] = _shown(row)
    note = f"Paired by item. Exact match and F1 are in points. {INTERVALS}"
    return Table.of("PRISME at its default dial, minus each system", list(lines.values()), note, 2)


def _shown(row: dict[str, Any]) -> str:
    interval = interval_of(row)
    return interval.format(100) if row["metric"] in _SHARES else interval.format(digits=3)
