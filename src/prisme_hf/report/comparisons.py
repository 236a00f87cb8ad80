"""PRISME against each other system on a user's task: paired differences, and their tables."""

from dataclasses import asdict, fields, replace
from statistics import fmean
from typing import Any

import numpy as np

from ..scoring.statistics import Interval, crossed_interval
from ..systems.registry import SUBJECT, spec_of
from ..tasks.metrics import token_f1
from .evidence import BY_ITEM, Condition, Evidence, by_item_and_seed
from .sections import score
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
    """The last dial scored, which is the controller's where it was."""
    default = evidence.attainable(SUBJECT)[-1:]
    return [row for row in comparisons if Condition.of(row) in default]


def leading(comparisons: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each rival, the first split's first metric: exact match, or the loss of plain text."""
    firsts: dict[str, dict[str, Any]] = {}
    for row in comparisons:
        firsts.setdefault(row["against"], row)
    return firsts


def interval_of(row: dict[str, Any]) -> Interval:
    return Interval(**{field.name: row[field.name] for field in fields(Interval)})


def headline(comparisons: list[dict[str, Any]]) -> list[str]:
    """The report's first lines, unwelcome ones first."""
    lines = []
    for system, row in leading(comparisons).items():
        is_loss = row["metric"] == "loss"
        bounds = [bound * (-1 if is_loss else 1) for bound in (row["low"] or 0, row["high"] or 0)]
        rank = 0 if max(bounds) < 0 else 2 if min(bounds) > 0 else 1
        outcome = ("beats", "cannot be told from", "trails")[rank]
        figure = f"{_shown(row)} {'nats' if is_loss else 'points'} on {row['split']}"
        name = spec_of(system).title or system
        lines.append((rank, f"{name} {outcome} PRISME: PRISME minus it is {figure}."))
    return [line for _, line in sorted(lines)]


def fallbacks(evidence: Evidence) -> list[str]:
    """A line for each seed whose controller did no better than a fixed number of actions."""
    return [
        f"At seed {record['seed']} the controller was no better than a fixed budget, so `value` "
        f"takes {count} action{'s' * (count > 1)} on the task's tokens, and declines on others."
        for record in evidence.records(SUBJECT)
        if (count := record["stages"]["D"]["chosen"]["value"]["settings"].get("value_actions"))
    ]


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
    """Means over seeds."""
    results = [row for row in evidence.rows if row["split"] == split]
    metrics = list(dict.fromkeys(name for row in results for name in row.get("metrics", ())))
    lines = []
    for condition in evidence.conditions:
        own = [row for row in results if Condition.of(row) == condition]
        if own:
            lines.append(
                [
                    str(condition),
                    _exact_match(evidence, condition, split),
                    percent(_mean(own, "token_f1")),
                    number(_mean(own, "loss"), 3),
                    *(number(_mean([r.get("metrics", {}) for r in own], m), 3) for m in metrics),
                    number(_mean(own, "mean_actions")),
                    percent(_mean(own, "cut_short")),
                ]
            )
    scores = ["exact match %", "token F1 %", "answer loss", *metrics]
    title = f"Scores on {split} ({results[0]['items']:,} items)"
    return Table(title, ["system", *scores, "actions", "cut short %"], lines)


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


def _exact_match(evidence: Evidence, condition: Condition, split: str) -> str:
    frame = evidence.select(condition, [split]).dropna(subset="answer")
    if frame["seed"].nunique() < 2:
        return score(frame, interval=True)
    table = by_item_and_seed(frame, "correct").T
    both = crossed_interval(table, np.zeros((1, table.shape[1])))
    low = max(0, both.low or 0)
    high = min(1, 1 if both.high is None else both.high)
    return f"{percent(both.mean)} [{percent(low)}, {percent(high)}]"


def _mean(rows: list[dict[str, Any]], key: str) -> float | None:
    values = [row[key] for row in rows if row.get(key) is not None]
    return fmean(values) if values else None


def _shown(row: dict[str, Any]) -> str:
    interval = interval_of(row)
    return interval.format(100) if row["metric"] in _SHARES else interval.format(digits=3)
