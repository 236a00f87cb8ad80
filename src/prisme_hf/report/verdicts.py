"""The study's claims, each put to its rule with the run's scores."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..evaluation.operations import Operations
from ..evaluation.prediction import is_oracle
from ..evaluation.statistics import Interval, seed_interval
from ..methods.registry import BACKBONE, SUBJECT, spec_of
from . import decisions
from .decisions import Status
from .scores import Condition, Scores


@dataclass(frozen=True)
class Verdict:
    claim: str
    status: Status
    reason: str
    figures: str = ""
    comparator: str | None = None
    numbers: dict[str, Any] = field(default_factory=dict)


def judge(scores: Scores) -> list[Verdict]:
    ours = _on_trial(scores)
    verdicts = []
    others = [*scores.config.systems, *(c.system for c in scores.conditions)]
    for system in dict.fromkeys(others):
        if system == SUBJECT:
            routers = scores.config.evaluation.schedules
            settings = [c for c in scores.attainable(system) if c.budget and c.router in routers]
            name = "its best fixed schedule"
        else:
            settings = [c for c in scores.attainable(system) if c.budget or c.router == "none"]
            name = system
        verdicts += _compare(scores, ours, _rivals(scores, ours, settings), system, name)
    return [*verdicts, _routing(scores, ours), _preservation(scores)]


def standings(scores: Scores) -> list[dict[str, Any]]:
    """How each condition stands against the one on trial, even while its verdict is withheld."""
    ours = _on_trial(scores)
    rows = []
    for theirs in (c for c in scores.conditions if not is_oracle(c.router)):
        lead = scores.lead(ours, theirs) if ours and ours != theirs else None
        figures = {"lead": lead and asdict(lead), "latency": scores.latency_of(theirs)}
        rows.append(theirs._asdict() | figures)
    return rows


def headline(scores: Scores, verdicts: list[Verdict]) -> list[str]:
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
    lines += scores.understated
    if scores.is_exploratory:
        lines.append("These are development splits, so every verdict is exploratory.")
    return lines


def _on_trial(scores: Scores) -> Condition | None:
    """PRISME with its controller or, where that was not scored, at its best."""
    candidates = [c for c in scores.attainable(SUBJECT) if c.budget]
    return next((c for c in candidates if c.router == "value"), None) or scores.best(candidates)


def _rivals(scores: Scores, ours: Condition | None, settings: list[Condition]) -> list[Condition]:
    """`COMPARATOR_RULE`'s two settings, which may be one and the same."""
    as_deep = [c for c in settings if ours and c.budget == ours.budget]
    alike = [c for c in as_deep if ours and c.router == ours.router] or as_deep
    return list(dict.fromkeys(filter(None, (scores.best(settings), scores.best(alike)))))


def _compare(
    scores: Scores, ours: Condition | None, rivals: list[Condition], system: str, name: str
) -> list[Verdict]:
    rules = {
        f"Meaningful effect over {name}": decisions.meaningful_effect,
        f"Dominates {name}": decisions.dominance,
    }
    gap = scores.gap(SUBJECT) or scores.gap(system)
    if gap or not (ours and rivals and scores.pooled):
        reason = gap or "nothing to compare was chosen on `calibration`"
        return [Verdict(claim, "withheld", reason, comparator=system) for claim in rules]
    meetings = sorted((_meet(scores, ours, r) for r in rivals), key=lambda m: m.quality.mean)
    verdicts = []
    for claim, rule in rules.items():
        each = [(meeting, rule(meeting.quality, meeting.latency)) for meeting in meetings]
        figures = "; ".join(f"{m.figures}: {d.status}" if each[1:] else m.figures for m, d in each)
        # The numbers are those against the more accurate setting, and then against each.
        numbers = meetings[0].numbers | {"settings": [m.numbers | d._asdict() for m, d in each]}
        decision = decisions.against_all([decision for _, decision in each])
        verdicts.append(Verdict(claim, *decision, figures, system, numbers))
    return verdicts


class _Meeting(NamedTuple):
    quality: Interval
    latency: Interval | None
    figures: str
    numbers: dict[str, Any]


def _meet(scores: Scores, ours: Condition, theirs: Condition) -> _Meeting:
    quality, within = scores.difference(ours, theirs)
    with_items = scores.crossed_difference(ours, theirs)
    latency = scores.latency_ratio(ours, theirs)
    each_seed = {
        str(seed): ratio.mean
        for seed in scores.latency
        if (ratio := scores.latency_ratio(ours, theirs, [seed]))
    }
    figures = f"{ours} minus {theirs}: "
    if len(within) > 1 and with_items:
        figures += f"{quality.format(100)} points ({with_items.format(100)} with new items too)"
    else:
        figures += f"{next(iter(within.values())).format(100)} points over items"
    figures += f", at {latency.mean:.2f}x its latency" if latency else ""
    if len(each_seed) > 1:
        figures += f" (by seed: {', '.join(f'{ratio:.2f}' for ratio in each_seed.values())})"
    numbers = {
        "setting": theirs._asdict(),
        "quality": asdict(quality),
        "seeds_and_items": with_items and asdict(with_items),
        "within_seed": [asdict(interval) for interval in within.values()],
        "latency_ratio": latency and asdict(latency),
        "latency_by_seed": each_seed,
    }
    return _Meeting(quality, latency, figures, numbers)


def _routing(scores: Scores, ours: Condition | None) -> Verdict:
    """Decided on answer tokens, since skipping an easy stop token is no sign of good routing."""
    claim = "H3: learned routing beats schedules"
    if (gap := scores.gap(SUBJECT)) or not (ours and ours.router == "value" and scores.pooled):
        return Verdict(claim, "withheld", gap or "the value router was not scored")
    if not len(scores.select(ours, ["calibration"])):
        return Verdict(claim, "withheld", "no schedule was chosen on `calibration`")
    figures, with_stop = _against_schedules(scores, ours, with_stop=True)
    figures = f"with the stop token, {figures}"
    numbers = {"loss": asdict(with_stop)}
    if scores.select(ours)["loss_without_stop"].isna().any():
        reason = "these predictions lack the loss on answer tokens; delete them and score again"
        return Verdict(claim, "withheld", reason, figures, numbers=numbers)
    deciding, loss = _against_schedules(scores, ours, with_stop=False)
    figures = f"loss on answer tokens at matched operations, {deciding}; {figures}"
    numbers["loss_without_stop"] = asdict(loss)
    return Verdict(claim, *decisions.routing(loss), figures, numbers=numbers)


def _against_schedules(scores: Scores, ours: Condition, with_stop: bool) -> tuple[str, Interval]:
    """The controller's loss less that of the schedule which did best on `calibration`."""
    operations = Operations(**scores.training_records(SUBJECT)[0]["operations"])
    column = "loss" if with_stop else "loss_without_stop"

    def excess_loss(router: str, splits: list[str] | None) -> list[float]:
        """Per seed, against a mix of budgets with the controller's mean cost."""
        ladder = [c for c in scores.attainable(SUBJECT) if c.router == router or c.budget == 0]
        ladder.sort(key=lambda condition: condition.budget)
        costs = [operations.extra(router, c.budget, c.budget) for c in ladder]
        losses = pd.concat(
            [scores.select(c, splits).groupby("seed")[column].mean() for c in ladder], axis=1
        )
        excess = []
        for seed, own in scores.select(ours, splits).groupby("seed"):
            actions = own["actions"].sum() + with_stop * own["stop_actions"].sum()
            tokens = own["tokens"].sum() + with_stop * own["stop_actions"].count()
            cost = operations.extra(ours.router, ours.budget, actions / max(1, tokens))
            excess.append(float(own[column].mean() - np.interp(cost, costs, losses.loc[seed])))
        return excess

    routers = scores.config.evaluation.schedules
    rival = max(routers, key=lambda router: np.mean(excess_loss(router, ["calibration"])))
    loss = seed_interval(excess_loss(rival, None))
    return f"{ours} minus {rival}: {loss.format(digits=4)}", loss


def _preservation(scores: Scores) -> Verdict:
    claim = "H5: budget 0 preserves the backbone"
    frozen, zero = (
        [
            row["cross_entropy"]
            for row in scores.language
            if row["system"] == system and row["budget"] == 0
        ]
        for system in (BACKBONE, SUBJECT)
    )
    if (gap := scores.gap(SUBJECT)) or not (frozen and zero):
        return Verdict(claim, "withheld", gap or "this run has no corpus")
    worst = max(zero, key=lambda value: abs(value - frozen[0]))
    figures = f"cross-entropy {worst:.4f} against {frozen[0]:.4f}"
    numbers = {"zero_budget": worst, "frozen": frozen[0]}
    return Verdict(claim, *decisions.preservation(worst, frozen[0]), figures, numbers=numbers)
