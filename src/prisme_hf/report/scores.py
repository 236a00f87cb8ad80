"""A run's scores, from the predictions and records that it has stored. No model is loaded."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..config.study import StudyConfig
from ..evaluation.prediction import Prediction, Score, is_oracle, summarise
from ..evaluation.statistics import (
    Interval,
    crossed_interval,
    median_interval,
    paired_bootstrap,
    seed_interval,
)
from ..inference.system import NO_DIAL
from ..methods.registry import BACKBONE, SUBJECT, Job, jobs_of, spec_of
from ..suite.splits import is_test
from ..training.probe import PROBE

# Columns of the user's own metrics start with these: a whole split's value, and an item's.
OVERALL = "overall:"
BY_ITEM = "item:"


class Condition(NamedTuple):
    system: str
    router: str
    budget: int

    @classmethod
    def of(cls, row: dict[str, Any]) -> "Condition":
        return cls(row["system"], row["router"], row["budget"])

    def __str__(self) -> str:
        return self.system if self.router == "none" else " ".join(map(str, self))


FROZEN = Condition(BACKBONE, *NO_DIAL)


class Grouping(NamedTuple):
    column: str
    values: dict[str, dict[str, str]]  # by split and item


@dataclass(frozen=True)
class Scores:
    config: StudyConfig
    is_preregistered: bool
    data_sha256: str
    predictions: pd.DataFrame  # a line for each system, dial, seed and item
    splits: list[str]  # those to report
    guesses: dict[str, dict[str, float]]  # by split and family
    training: dict[Job, dict[str, Any]]
    language: list[dict[str, Any]]
    latency: dict[int, dict[str, Any]]  # by seed, of those that are timed
    labels: tuple[str, ...] = ()  # if the answers form a closed set
    has_spans: bool = False
    grouping: Grouping | None = None
    unrelated: Sequence[dict[str, Any]] = ()  # by job, the requests whose answers are unchanged

    @property
    def is_exploratory(self) -> bool:
        return not (self.is_preregistered and is_test(self.splits[0]))

    @property
    def pooled(self) -> list[str]:
        """The splits of the suite on which verdicts rest."""
        return [split for split in self.splits if not split.endswith("compose")]

    @cached_property
    def groups(self) -> dict[Condition, pd.DataFrame]:
        groups = self.predictions.groupby(list(Condition._fields), sort=False)
        return {Condition(system, router, int(n)): group for (system, router, n), group in groups}

    @cached_property
    def conditions(self) -> list[Condition]:
        """In the order of the jobs; systems that were scored into the run come last."""
        order = [BACKBONE, PROBE, *(job.system for job in jobs_of(self.config))]
        order += [condition.system for condition in self.groups]
        return sorted(self.groups, key=lambda condition: order.index(condition.system))

    @cached_property
    def defaults(self) -> list[Condition]:
        """Each system at the last dial scored, which is the controller's where it has one."""
        return list({c.system: c for c in self.conditions if not is_oracle(c.router)}.values())

    @property
    def after(self) -> Condition:
        """The adapter, as it answers by default."""
        return next(condition for condition in self.defaults if condition.system == SUBJECT)

    @cached_property
    def rows(self) -> list[Score]:
        """One for each condition, seed and split."""
        rows = []
        for condition in self.conditions:
            frame = self.groups[condition]
            by_seed_and_split = defaultdict(list)
            for line in frame.astype(object).where(frame.notna(), None).to_dict("records"):
                by_seed_and_split[line["seed"], line["split"]].append(line)
            for (seed, split), lines in sorted(by_seed_and_split.items()):
                place = condition._asdict() | {"seed": seed, "split": split}
                rows.append(place | _summary(lines, bool(self.labels), self.has_spans))
        return rows

    def over_seeds(self, condition: Condition, split: str) -> Score | None:
        """The mean of a condition's scores; None if it has none."""
        own = [row for row in self.rows if Condition.of(row) == condition and row["split"] == split]
        if len(own) < 2:
            return own[0] if own else None
        row = own[0] | _means(own) | {"metrics": _means([r.get("metrics", {}) for r in own])}
        if row["exact_match"] is None:
            return row
        frame = self.select(condition, [split]).dropna(subset="answer")
        table = by_item_and_seed(frame, "correct").T
        both = crossed_interval(
            table, np.zeros((1, table.shape[1])), _questions(frame, table.columns)
        )
        low = max(0, both.low or 0)
        high = min(1, 1 if both.high is None else both.high)
        return row | {"exact_match_low": low, "exact_match_high": high}

    def select(self, condition: Condition, splits: list[str] | None = None) -> pd.DataFrame:
        """A condition's predictions; by default on the pooled regimes."""
        group = self.groups[condition]
        return group[group["split"].isin(self.pooled if splits is None else splits)]

    def attainable(self, system: str) -> list[Condition]:
        return [c for c in self.conditions if c.system == system and not is_oracle(c.router)]

    def best(self, candidates: list[Condition]) -> Condition | None:
        """The most accurate on `calibration`, and of equals the cheapest."""
        if len(candidates) == 1:
            return candidates[0]
        scored = {c: f for c in candidates if len(f := self.select(c, ["calibration"]))}
        return max(
            scored,
            key=lambda c: (scored[c]["correct"].mean(), -scored[c]["actions"].mean()),
            default=None,
        )

    def gap(self, system: str) -> str | None:
        """Why claims about a system must be withheld, if they must."""
        frame = self.predictions
        if system not in self.config.systems:  # someone else's, scored into this run
            scored = set(frame.loc[frame["system"] == system, "split"])
            return None if scored >= set(self.pooled) else f"{system} lacks a pooled regime"
        for job in (job for job in jobs_of(self.config) if job.system in (system, BACKBONE)):
            own = (frame["system"] == job.system) & (frame["seed"] == job.seed)
            if job not in self.training or not set(frame.loc[own, "split"]) >= set(self.pooled):
                return f"{job} is not yet trained and scored"
            for stage, record in self.training[job]["stages"].items():
                if not record["complete"]:
                    return f"stage {stage} of {job} is incomplete"
        return None

    def difference(self, a: Condition, b: Condition) -> tuple[Interval, dict[int, Interval]]:
        """Pooled exact match, a - b: across seeds, and within each."""
        pairs = self._paired_by_seed(a, b)
        within = {seed: paired_bootstrap(*pair, seed=seed) for seed, pair in pairs.items()}
        return seed_interval([interval.mean for interval in within.values()]), within

    def lead(self, a: Condition, b: Condition) -> Interval | None:
        """The first of `difference`, for a run under way: over the seeds that are scored alike."""
        gaps = [left - right for left, right in self._paired_by_seed(a, b).values()]
        means = [gap.mean() for gap in gaps if gap.notna().all()]
        return seed_interval(means) if means else None

    def _paired_by_seed(self, a: Condition, b: Condition) -> dict[int, tuple[pd.Series, pd.Series]]:
        """A system that has only one seed by design meets every seed of `a`."""
        left, right = (by_item_and_seed(self.select(c), "correct") for c in (a, b))
        has_one = sum(job.system == b.system for job in jobs_of(self.config)) <= 1
        return {
            int(ours): (left[ours].dropna(), right[theirs].dropna())
            for ours in left.columns
            for theirs in (right.columns[:1] if has_one else right.columns.intersection([ours]))
        }

    def crossed_difference(
        self, a: Condition, b: Condition, column: str = "correct", splits: list[str] | None = None
    ) -> Interval | None:
        """a - b over seeds and items at once; None if they have no scored item in common."""
        left, right = (by_item_and_seed(self.select(c, splits), column).dropna() for c in (a, b))
        items = left.index.intersection(right.index)
        if not len(items):
            return None
        questions = _questions(self.select(a, splits), items)
        return crossed_interval(left.loc[items].T, right.loc[items].T, questions)

    def latency_ratio(
        self, a: Condition, b: Condition = FROZEN, seeds: Sequence[int] = ()
    ) -> Interval | None:
        """a over b: the median over the items of every timed seed, or of some `seeds`."""
        pairs = [(self._timing(a, seed), self._timing(b, seed)) for seed in seeds or self.latency]
        ratios = [np.divide(ours, theirs) for ours, theirs in pairs if ours and theirs]
        return median_interval(np.concatenate(ratios)) if ratios else None

    def latency_of(self, condition: Condition) -> float | None:
        """In units of the backbone's."""
        return ratio.mean if (ratio := self.latency_ratio(condition)) else None

    def _timing(self, condition: Condition, seed: int) -> list[float] | None:
        """Each item's milliseconds for a token."""
        rows = {Condition.of(row): row["item_ms"] for row in self.latency[seed]["rows"]}
        stand_in = rows[FROZEN] if spec_of(condition.system).decodes_as_backbone else None
        return rows.get(condition, stand_in)

    def training_records(self, system: str) -> list[dict[str, Any]]:
        """Of its trained seeds."""
        return [record for job, record in self.training.items() if job.system == system]

    @property
    def understated(self) -> list[str]:
        """A line for each rival that was to train until it stalled, and met a limit first."""
        systems = dict.fromkeys(
            job.system
            for job, record in self.training.items()
            if any(stage.get("still_improving") for stage in record["stages"].values())
        )
        return [f"{name} was still improving when it reached its limit." for name in systems]

    @property
    def seconds(self) -> dict[str, float]:
        """Of training one seed, for each system that trains."""
        return {
            system: fmean(map(seconds_of, records))
            for system in self.config.systems
            if (records := self.training_records(system)) and records[0]["stages"]
        }


def seconds_of(record: dict[str, Any]) -> float:
    return sum(stage["seconds"] for stage in record["stages"].values())


def mean_actions(frame: pd.DataFrame) -> float:
    return frame["actions"].sum() / max(1, frame["tokens"].sum())


def by_item_and_seed(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    return frame.pivot(index="id", columns="seed", values=column).astype(float)


def _questions(frame: pd.DataFrame, ids: pd.Index) -> pd.Series:
    """A number for each of `ids`, which is equal for copies of a row in one split."""
    items = frame.drop_duplicates("id").set_index("id")
    return items.groupby(["split", "question"]).ngroup()[ids]


def _summary(lines: list[dict[str, Any]], has_labels: bool, has_spans: bool) -> Score:
    names = [field.name for field in fields(Prediction)]
    predictions = [Prediction(**{n: line[n] for n in names if n in line}) for line in lines]
    questions = {line["id"]: line["question"] for line in lines}
    aliases = {line["id"]: line["aliases"] for line in lines} if has_spans else None
    summary = summarise(predictions, has_labels, questions, aliases)
    answered = next((line for line in lines if line["answer"] is not None), {})
    metrics = {
        name.removeprefix(OVERALL): value
        for name, value in answered.items()
        if name.startswith(OVERALL) and value is not None
    }
    return summary | ({"metrics": metrics} if metrics else {})


def _means(rows: list[dict[str, Any]]) -> dict[str, float]:
    keys = (key for key, value in rows[0].items() if isinstance(value, float))
    return {key: fmean(row[key] for row in rows if row.get(key) is not None) for key in keys}
