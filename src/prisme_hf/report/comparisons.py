"""PRISME against each other system on a user's task: paired differences, and their tables."""

from dataclasses import asdict, fields, replace
from statistics import fmean
from typing import Any

import numpy as np

from ..scoring.statistics import Interval, crossed_interval
from ..systems.registry import SUBJECT
from ..tasks.metrics import token_f1
from .evidence import BY_ITEM, Condition, Evidence, by_item_and_seed
from .scores import scores_table
from .table import Table, number, percent

INTERVALS = (
    "Intervals are 95 %, and cover both the sampling of items and the seeds. For a system with one "
    "seed they cannot cover its own training noise."
)
_SHARES = ("exact_match", "token_f1")  # shown in points


def compare(evidence: Evidence) -> list[dict[str, Any]]:
    """Each of PRISME's dials minus each other system, at the same dial if it has one."""
    frame = evidence.frame
    texts = frame[["prediction", "answer"]].fillna("").to_numpy()
    is_asked = frame["answer"].notna()  # plain text has only a loss
    frame = frame.assign(
        exact_match=frame["correct"].where(is_asked),
        token_f1=np.where(is_asked, [token_f1(*pair) for pair in texts], np.nan),
    )
    evidence = replace(evidence, frame=frame)
    columns = [*_SHARES, "loss", *frame.filter(regex=f"^{BY_ITEM}")]
    return [
        ours._asdict()
        | {"against": theirs.system, "split": split, "metric": column.removeprefix(BY_ITEM)}
        | asdict(interval)
        for split in evidence.splits
        for ours in evidence.attainable(SUBJECT)
        for theirs in evidence.conditions
        if theirs.system != SUBJECT and (theirs.router == "none" or theirs[1:] == ours[1:])
        for column in columns
        if (interval := evidence.crossed_difference(ours, theirs, column, [split]))
    ]


def at_default_dial(evidence: Evidence, comparisons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in comparisons if Condition.of(row) == evidence.after]


def leading(comparisons: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each rival, the first split's first metric: exact match, or the loss of plain text."""
    firsts: dict[str, dict[str, Any]] = {}
    for row in comparisons:
        firsts.setdefault(row["against"], row)
    return firsts


def interval_of(row: dict[str, Any]) -> Interval:
    return Interval(**{field.name: row[field.name] for field in fields(Interval)})


def difference_table(comparisons: list[dict[str, Any]]) -> Table:
    metrics = list(dict.fromkeys(row["metric"] for row in comparisons))
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for row in comparisons:
        cells.setdefault((row["split"], row["against"]), {})[row["metric"]] = _shown(row)
    rows = [[*key, *(shown.get(metric, "-") for metric in metrics)] for key, shown in cells.items()]
    columns = ["split", "minus", *(metric.replace("_", " ") for metric in metrics)]
    note = f"Paired by item. Exact match and token F1 are in points. {INTERVALS}"
    return Table("PRISME at its default dial, minus each system", columns, rows, note, 2)


def split_table(evidence: Evidence, split: str) -> Table:
    rows = (over_seeds(evidence, condition, split) for condition in evidence.conditions)
    return scores_table([row for row in rows if row])


def over_seeds(evidence: Evidence, condition: Condition, split: str) -> dict[str, Any] | None:
    """A condition's row of results, with means over its seeds; None if it is not scored."""
    own = [r for r in evidence.rows if Condition.of(r) == condition and r["split"] == split]
    if len(own) < 2:
        return own[0] if own else None
    row = own[0] | _means(own) | {"metrics": _means([r.get("metrics", {}) for r in own])}
    if row["exact_match"] is None:
        return row
    frame = evidence.select(condition, [split]).dropna(subset="answer")
    table = by_item_and_seed(frame, "correct").T
    both = crossed_interval(table, np.zeros((1, table.shape[1])))
    low = max(0, both.low or 0)
    high = min(1, 1 if both.high is None else both.high)
    return row | {"exact_match_low": low, "exact_match_high": high}


def seed_table(evidence: Evidence) -> Table:
    rows = [
        [
            row["split"],
            str(Condition.of(row)),
            str(row["seed"]),
            percent(row["exact_match"]),
            number(row["loss"], 3),
        ]
        for row in evidence.rows
        if len(evidence.config.seeds) > 1
    ]
    columns = ["split", "system", "seed", "exact match %", "answer loss"]
    return Table("Each seed", columns, rows, text_columns=2)


def _means(rows: list[dict[str, Any]]) -> dict[str, float]:
    keys = (key for key, value in rows[0].items() if isinstance(value, float))
    return {key: fmean(row[key] for row in rows if row.get(key) is not None) for key in keys}


def _shown(row: dict[str, Any]) -> str:
    interval = interval_of(row)
    return interval.format(100) if row["metric"] in _SHARES else interval.format(digits=3)
