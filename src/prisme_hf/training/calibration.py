"""Stage D: the routers' thresholds, swept over stored rollouts of calibration examples."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.rows import TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.controller import Forecast
from ..model.routers import EntropyRouter, NormRouter, Router, ValueRouter
from ..model.settings import MAX_BUDGET
from ..model.thinking import ActionResult
from ..model.workspace import Workspace
from .rollouts import Rollout, roll_out
from .states import StateStore

EXACT_MATCH_MARGIN = 0.01
LOSS_MARGIN = 0.02  # as a share of the loss after one action
LAMBDAS = (-1.0, 0.0, *(round(1e-3 * 1.4**n, 5) for n in range(21)))  # -1: hardly ever stop
KAPPAS = (-0.25, -0.1, 0.0, 0.1, 0.25, 0.5, 1.0)  # below zero, doubt is a reason to go on
# Where later actions add so much exact match, rows deeper than any in calibration will need more.
# A penalty above the second figure, or any kappa above zero, would cut those short.
_DEPTH_MATTERS = 0.05
_PATIENT_LAMBDA = 0.005
_LUCKY_ROWS = 2.5
_QUANTILES = 41


@dataclass(frozen=True)
class Outcome:
    """Teacher-forced, which for exact match equals greedy decoding."""

    settings: dict[str, float]
    exact_match: float
    loss: float
    mean_actions: float


def calibrate(
    model: PrismeForCausalLM,
    rows: TokenRows | StateStore,
    seen: NDArray[np.bool_] | None = None,
) -> dict[str, Any]:
    """Set the thresholds and the dial's defaults in the model's config, and return the evidence.

    The controller is not judged on the rows that it has `seen`, unless those are all.
    """
    editor = model.editor
    head = partial(logits_of, model.backbone)
    entropy = EntropyRouter(editor, head)
    norm = NormRouter(editor, head)

    def signals(workspace: Workspace, _: ActionResult) -> dict[str, Tensor]:
        return {"entropy": entropy.signal(workspace), "norm": norm.signal(workspace)}

    def forecasts(workspace: Workspace, _: ActionResult) -> dict[str, Tensor]:
        forecast = editor.controller.forecast(workspace)
        return {
            "mean": forecast.mean,
            "spread": forecast.spread,
            "best": forecast.best_action()[2],
        }

    # No router's pairs depend on when it stops, so one full rollout serves every threshold.
    uniform, valued = roll_out(
        model,
        rows,
        [
            (lambda *_: Router(editor, head), signals),
            (lambda *_: ValueRouter(editor, head), forecasts),
        ],
        "calibration",
    )
    first_loss = float(uniform["loss"][:, 1].mean())
    unseen = valued
    if seen is not None and not seen.all():
        is_kept = ~torch.from_numpy(seen)[valued["row"]]
        unseen = {key: tokens[is_kept] for key, tokens in valued.items()}
    chosen = {
        "entropy": cheapest(list(_sweep_threshold(uniform, "entropy")), first_loss),
        "norm": cheapest(list(_sweep_threshold(uniform, "norm")), first_loss),
        "value": _penalties(unseen, _depth_matters(uniform), first_loss),
    }
    model.config.update({"value_actions": None})
    for outcome in chosen.values():
        model.config.update(outcome.settings)
    model.config.update({"router": "value", "budget": MAX_BUDGET})
    return {name: asdict(outcome) for name, outcome in chosen.items()}


def _outcome(rollout: Rollout, acts: Tensor, settings: dict[str, float]) -> Outcome:
    """The result if each token stops at the first step where `acts`, [tokens, steps], is False."""
    actions = (acts & rollout["is_open"][:, None]).cumprod(1).sum(1, keepdim=True)
    right, loss = (rollout[key].gather(1, actions)[:, 0] for key in ("right", "loss"))
    wrong_rows = rollout["row"][~right].unique()
    before_stop = actions[~rollout["is_last"]].float()
    return Outcome(
        settings,
        exact_match=1 - len(wrong_rows) / int(rollout["is_last"].sum()),
        loss=float(loss.mean()),
        mean_actions=float(before_stop.sum()) / max(1, len(before_stop)),
    )


def _sweep_threshold(rollout: Rollout, name: str) -> Iterator[Outcome]:
    signal = rollout[name]
    quantiles = signal[signal.isfinite()].quantile(torch.linspace(0, 1, _QUANTILES))
    for threshold in (0.0, *(float(f"{value:.4g}") for value in quantiles.tolist())):
        yield _outcome(rollout, signal >= threshold, {f"{name}_threshold": threshold})


def _depth_matters(rollout: Rollout) -> bool:
    steps = torch.arange(MAX_BUDGET)
    one, most = (_outcome(rollout, steps < budget, {}).exact_match for budget in (1, MAX_BUDGET))
    return most - one > _DEPTH_MATTERS


def _penalties(rollout: Rollout, depth_matters: bool, first_loss: float) -> Outcome:
    outcomes = list(_sweep_penalties(rollout, depth_matters))
    if depth_matters:
        return cheapest(outcomes, first_loss)
    # Settings then differ mostly by chance, so more actions have to earn their place.
    rows = int(rollout["is_last"].sum())
    best = max(outcome.exact_match for outcome in outcomes)
    floor = best - max(EXACT_MATCH_MARGIN, _LUCKY_ROWS / rows)
    accurate = (outcome for outcome in outcomes if outcome.exact_match >= floor)
    return min(accurate, key=lambda outcome: outcome.loss + _PATIENT_LAMBDA * outcome.mean_actions)


def _sweep_penalties(rollout: Rollout, is_patient: bool) -> Iterator[Outcome]:
    mean, spread, best = (rollout[key].unbind(1) for key in ("mean", "spread", "best"))
    forecasts = [Forecast(*step) for step in zip(mean, spread, best, strict=True)]
    for cost, caution in product(LAMBDAS, KAPPAS):
        if is_patient and (cost > _PATIENT_LAMBDA or caution > 0):
            continue
        worth = [f.worth(best[n], MAX_BUDGET - n, cost, caution) for n, f in enumerate(forecasts)]
        settings = {"value_lambda": cost, "value_kappa": caution}
        yield _outcome(rollout, torch.stack(worth, 1) > 0, settings)


def cheapest(outcomes: list[Outcome], first_loss: float) -> Outcome:
    """Of the settings near the best exact match, the cheapest whose loss is near their best.

    Exact match comes first, since an overconfident editor has its lowest loss by hardly acting.
    The loss decides the rest, since between close settings exact match moves mostly by chance.
    """
    floor = max(outcome.exact_match for outcome in outcomes) - EXACT_MATCH_MARGIN
    accurate = [outcome for outcome in outcomes if outcome.exact_match >= floor]
    lowest = min(outcome.loss for outcome in accurate)
    allowed = lowest + LOSS_MARGIN * first_loss
    good = (outcome for outcome in accurate if outcome.loss <= allowed)
    return min(good, key=lambda outcome: (outcome.mean_actions, outcome.loss))
