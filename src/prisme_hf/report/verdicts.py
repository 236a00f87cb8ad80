"""The study's claims, each put to its rule with the run's evidence."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..scoring.operations import Operations
from ..scoring.statistics import Interval, seed_interval
from ..systems.registry import BACKBONE, SUBJECT, spec_of
from . import decisions
from .decisions import Status
from .evidence import Condition, Evidence


@dataclass(frozen=True)
class Verdict:
    claim: str
    status: Status
    reason: str
    figures: str = ""
    comparator: str | None = None
    numbers: dict[str, Any] = field(default_factory=dict)


def judge(evidence: Evidence) -> list[Verdict]:
    candidates = [c for c in evidence.attainable(SUBJECT) if c.budget]
    ours = next((c for c in candidates if c.router == "value"), None) or evidence.best(candidates)
    verdicts = []
    others = [*evidence.config.systems, *(c.system for c in evidence.conditions)]
    for system in dict.fromkeys(others):
        if system == SUBJECT:
            schedules = [c for c in candidates if c.router in evidence.config.evaluation.schedules]
            theirs = _rival(evidence, ours, schedules)
            name = "its best fixed schedule"
        else:
            settings = [c for c in evidence.attainable(system) if c.budget or c.router == "none"]
            theirs = _rival(evidence, ours, settings)
            name = system
        verdicts += _compare(evidence, ours, theirs, system, name)
    return [*verdicts, _routing(evidence, ours), _preservation(evidence)]


def headline(evidence: Evidence, verdicts: list[Verdict]) -> list[str]:
    """The report's first lines, unwelcome ones first."""
    lines = []
    for verdict in verdicts:
        if verdict.claim.startswith("Meaningful") and verdict.comparator and verdict.numbers:
            quality = Interval(**verdict.numbers["quality"])
            name = verdict.comparator
            # With one seed, the interval over items is all there is.
            spread = (
                quality
                if quality.low is not None
                else Interval(**verdict.numbers["within_seed"][0])
            )
            if (
                name != SUBJECT
                and spread.low is not None
                and spread.high is not None
                and spread.low <= 0
            ):
                name = spec_of(name).title or name
                outcome = "beats" if spread.high < 0 else "ties"
                lines.append(
                    f"{name} {outcome} PRISME: PRISME minus it is {spread.format(100)} points."
                )
    if evidence.is_exploratory:
        lines.append("These are development splits, so every verdict is exploratory.")
    return lines


def _rival(
    evidence: Evidence, ours: Condition | None, settings: list[Condition]
) -> Condition | None:
    """The more accurate of two settings fixed beforehand: calibration's best, and one like ours.

    Calibration has no deep problems. Left to it alone, a control could get a smaller budget than
    PRISME has, and lose for that reason only.
    """
    as_deep = [c for c in settings if ours and c.budget == ours.budget]
    alike = [c for c in as_deep if ours and c.router == ours.router] or as_deep
    named = filter(None, (evidence.best(settings), evidence.best(alike)))
    return max(named, key=lambda c: evidence.select(c)["correct"].mean(), default=None)


def _compare(
    evidence: Evidence, ours: Condition | None, theirs: Condition | None, system: str, name: str
) -> list[Verdict]:
    rules = {
        f"Meaningful effect over {name}": decisions.meaningful_effect,
        f"Dominates {name}": decisions.dominance,
    }
    gap = evidence.gap(SUBJECT) or evidence.gap(system)
    if gap or not (ours and theirs and evidence.pooled):
        reason = gap or "nothing to compare was chosen on `calibration`"
        return [Verdict(claim, "withheld", reason, comparator=system) for claim in rules]
    quality, within = evidence.difference(ours, theirs)
    latency = evidence.latency_ratio(ours, theirs)
    shown = quality.format(100) if len(within) > 1 else next(iter(within.values())).format(100)
    figures = f"{ours} minus {theirs}: {shown} points{'' if len(within) > 1 else ' over items'}" + (
        f", at {latency.mean:.2f}x its latency" if latency else ""
    )
    numbers = {
        "quality": asdict(quality),
        "within_seed": [asdict(interval) for interval in within.values()],
        "latency_ratio": latency and asdict(latency),
    }
    return [
        Verdict(claim, *rule(quality, latency), figures, system, numbers)
        for claim, rule in rules.items()
    ]


def _routing(evidence: Evidence, ours: Condition | None) -> Verdict:
    claim = "H3: learned routing beats schedules"
    records = evidence.records(SUBJECT)
    if (gap := evidence.gap(SUBJECT)) or not (
        records and ours and ours.router == "value" and evidence.pooled
    ):
        return Verdict(claim, "withheld", gap or "the value router was not scored")
    operations = Operations(**records[0]["operations"])
    routers = evidence.config.evaluation.schedules

    def excess_loss(router: str, splits: list[str] | None) -> list[float]:
        """Per seed: the controller's loss, less that of a mix of budgets with its mean cost."""
        ladder = [c for c in evidence.attainable(SUBJECT) if c.router == router or c.budget == 0]
        ladder.sort(key=lambda condition: condition.budget)
        costs = [operations.extra(router, c.budget, c.budget) for c in ladder]
        losses = pd.concat(
            [evidence.select(c, splits).groupby("seed")["loss"].mean() for c in ladder], axis=1
        )
        excess = []
        for seed, own in evidence.select(ours, splits).groupby("seed"):
            actions = (own["actions"].sum() + own["stop_actions"].sum()) / (
                own["tokens"].sum() + own["stop_actions"].count()
            )
            cost = operations.extra(ours.router, ours.budget, actions)
            excess.append(float(own["loss"].mean() - np.interp(cost, costs, losses.loc[seed])))
        return excess

    if not len(evidence.select(ours, ["calibration"])):
        return Verdict(claim, "withheld", "no schedule was chosen on `calibration`")
    rival = max(routers, key=lambda router: np.mean(excess_loss(router, ["calibration"])))
    loss = seed_interval(excess_loss(rival, None))
    figures = f"answer loss, {ours} minus {rival} at matched operations: {loss.format(digits=4)}"
    return Verdict(claim, *decisions.routing(loss), figures, numbers={"loss": asdict(loss)})


def _preservation(evidence: Evidence) -> Verdict:
    claim = "H5: budget 0 preserves the backbone"
    frozen, zero = (
        [
            row["cross_entropy"]
            for row in evidence.language
            if row["system"] == system and row["budget"] == 0
        ]
        for system in (BACKBONE, SUBJECT)
    )
    if (gap := evidence.gap(SUBJECT)) or not (frozen and zero):
        return Verdict(claim, "withheld", gap or "this run has no corpus")
    worst = max(zero, key=lambda value: abs(value - frozen[0]))
    figures = f"cross-entropy {worst:.4f} against {frozen[0]:.4f}"
    numbers = {"zero_budget": worst, "frozen": frozen[0]}
    return Verdict(claim, *decisions.preservation(worst, frozen[0]), figures, numbers=numbers)
