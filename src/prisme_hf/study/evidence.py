"""What a run has stored, arranged for comparisons. No model is loaded."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..data.suite.folder import MANIFEST
from ..evaluation.oracles import is_oracle
from ..evaluation.statistics import Interval, median_interval, paired_bootstrap, seed_interval
from ..evaluation.summary import summarise
from ..storage import read_json
from .config import UNSEEDED
from .folder import Job, Run
from .predictions import CONDITION, as_predictions, read_predictions

POOLED = ("iid", "template", "depth")


class Condition(NamedTuple):
    system: str
    router: str
    budget: int

    def __str__(self) -> str:
        return (
            self.system if self.router == "none" else f"{self.system} {self.router} {self.budget}"
        )


class Evidence:
    def __init__(self, run: Run) -> None:
        self.run, self.config, frame = run, run.config, read_predictions(run)
        self.frame = frame
        self.tier = "test" if frame["split"].str.startswith("test").any() else "dev"
        present = set(frame["split"])
        self.splits = [s for r in (*POOLED, "compose") if (s := f"{self.tier}_{r}") in present]
        self.pooled = [split for split in self.splits if not split.endswith("compose")]
        self.groups = {
            Condition(s, r, int(b)): g for (s, r, b), g in frame.groupby(CONDITION, sort=False)
        }
        order = {job.system: number for number, job in reversed(list(enumerate(run.jobs)))}
        self.conditions = sorted(self.groups, key=lambda c: order.get(c.system, len(run.jobs)))
        self.training = {job: record for job in run.jobs if (record := run.training(job))}
        self.latency = read_json(run.latency) if run.latency.exists() else None
        self.manifest = read_json(run.suite / MANIFEST)

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One row of results for each condition, seed and split."""
        return [
            condition._asdict()
            | {"seed": int(seed), "split": split}
            | summarise(as_predictions(group))
            for condition in self.conditions
            for (seed, split), group in self.groups[condition].groupby(["seed", "split"])
        ]

    @cached_property
    def language(self) -> list[dict[str, Any]]:
        part = "test" if self.tier == "test" else "val"
        paths = (self.run.language(part, job) for job in self.run.jobs)
        return [row for path in paths if path.exists() for row in read_json(path)["rows"]]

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
        if system not in self.config.systems:  # someone else's, scored into this run
            scored = set(self.frame.loc[self.frame["system"] == system, "split"])
            return None if scored >= set(self.pooled) else f"{system} lacks a pooled regime"
        for job in self.run.jobs:
            if job.system not in (system, "frozen"):
                continue
            if job not in self.training or not all(
                self.run.predictions(s, job).exists() for s in self.pooled
            ):
                return f"{job} is not yet trained and scored"
            for stage, record in self.training[job]["stages"].items():
                if not record["complete"]:
                    return f"stage {stage} of {job} is incomplete"
        return None

    def difference(
        self, a: Condition, b: Condition, column: str = "correct", splits: list[str] | None = None
    ) -> tuple[Interval, dict[int, Interval]]:
        """a - b: across seeds, and within each. A system with one seed meets every seed of `a`."""
        left, right = (
            {
                int(seed): g.set_index("id")[column].astype(float)
                for seed, g in self.select(c, splits).groupby("seed")
            }
            for c in (a, b)
        )
        shared = (
            next(iter(right.values()))
            if b.system in UNSEEDED or b.system not in self.config.systems
            else None
        )
        pairs = {seed: (scores, right.get(seed, shared)) for seed, scores in left.items()}
        within = {s: paired_bootstrap(x, y, seed=s) for s, (x, y) in pairs.items() if y is not None}
        return seed_interval([interval.mean for interval in within.values()]), within

    def timing(self, condition: Condition) -> dict[str, Any] | None:
        rows = self.latency["rows"] if self.latency else []
        return next(
            (row for row in rows if tuple(row[key] for key in CONDITION) == condition), None
        )

    def latency_ratio(self, a: Condition, b: Condition) -> Interval | None:
        first, second = self.timing(a), self.timing(b)
        return (
            median_interval(np.divide(first["item_ms"], second["item_ms"]))
            if first and second
            else None
        )

    def guesses(self, split: str) -> dict[str, float]:
        """Per family, the best score of the manifest's strategies that do no reasoning."""
        families, scores = (
            (*self.config.data.families, "compose"),
            self.manifest["splits"][split]["guesses"],
        )
        return {family: max(scores[family].values()) for family in scores if family in families}

    def first_record(self, system: str) -> dict[str, Any] | None:
        jobs: list[Job] = [job for job in self.training if job.system == system]
        return self.training[jobs[0]] if jobs else None
