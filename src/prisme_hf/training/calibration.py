"""Stage D: the routers' thresholds, swept over stored rollouts of calibration examples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.rows import TokenRows
from ..model import PrismeForCausalLM
from ..model.controller import Forecast
from ..model.routers import EntropyRouter, NormRouter, Router, ValueRouter
from ..model.settings import MAX_BUDGET
from ..model.thinking import ActionResult
from ..model.workspace import Workspace
from .rollouts import Rollout, roll_out
from .sampled_softmax import HeadSampler
from .states import StateStore

EXACT_MATCH_MARGIN = 0.005  # half of the point that may be lost on new rows
STANDARD_ERRORS = 2
ACTION_PRICE = 0.005  # in nats
_ENOUGH_TOKENS = 200  # any that are missing count as gaining nothing, or one row could decide
LAMBDAS = (0.0, *(round(1e-3 * 1.4**n, 5) for n in range(21)))
KAPPAS = (-0.25, -0.1, 0.0, 0.1, 0.25, 0.5, 1.0)  # below zero, doubt is a reason to go on
_NEVER_STOP = (-1.0, KAPPAS[0])  # no forecast is of more than a nat
# Where later actions add so much exact match, rows deeper than any in calibration will need more.
# A lambda above the price of an action, or any kappa above zero, would cut those short.
_DEPTH_MATTERS = 0.01
_QUANTILES = 41


@dataclass(frozen=True)
class Outcome:
    """Teacher-forced, which for exact match equals greedy decoding."""

    settings: dict[str, float]
    is_right: Tensor  # [rows]
    losses: Tensor  # [rows]: each one's sum over its tokens
    mean_actions: float
    tokens: int

    @property
    def loss(self) -> float:
        return float(self.losses.sum()) / self.tokens

    @property
    def costs(self) -> Tensor:
        """Each row's part in the cost."""
        price = ACTION_PRICE * self.mean_actions / len(self.losses)
        return self.losses / max(self.tokens, _ENOUGH_TOKENS) + price

    @property
    def exact_match(self) -> float:
        return float(self.is_right.double().mean())

    def rows_lost_to(self, other: "Outcome") -> float:
        """The share that only `other` has right."""
        return float((other.is_right & ~self.is_right).double().mean())

    def record(self) -> dict[str, Any]:
        names = ("settings", "exact_match", "loss", "mean_actions")
        return {name: getattr(self, name) for name in names}


def calibrate(
    model: PrismeForCausalLM,
    rows: TokenRows | StateStore,
    seen: NDArray[np.bool_] | None = None,
    sampler: HeadSampler | None = None,
) -> dict[str, Any]:
    """Set the thresholds and the dial's defaults in the model's config, and return the evidence.

    The controller is not judged on the rows that it has `seen`, unless those are all.
    """
    editor = model.editor

    def signals(router: Router, workspace: Workspace, _: ActionResult) -> dict[str, Tensor]:
        return {
            "entropy": EntropyRouter(editor, router.head).signal(workspace),
            "norm": NormRouter(editor, router.head).signal(workspace),
        }

    def forecasts(_router: Router, workspace: Workspace, _: ActionResult) -> dict[str, Tensor]:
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
            (lambda head, _: Router(editor, head), signals),
            (lambda head, _: ValueRouter(editor, head), forecasts),
        ],
        "calibration",
        sampler,
    )
    unseen, unseen_uniform = (_without_rows(rollout, seen) for rollout in (valued, uniform))
    chosen = {
        "entropy": choose(_sweep_threshold(uniform, "entropy")),
        "norm": choose(_sweep_threshold(uniform, "norm")),
        "value": choose(
            _sweep_penalties(unseen, _depth_matters(uniform)), _best_budget(unseen_uniform)
        ),
    }
    model.config.update({"value_actions": None})
    for outcome in chosen.values():
        model.config.update(outcome.settings)
    model.config.update({"router": "value", "budget": MAX_BUDGET})
    return {name: outcome.record() for name, outcome in chosen.items()}


def choose(outcomes: Iterable[Outcome], best_budget: float = 0) -> Outcome:
    """The lowest loss, with a price on each action, of those that keep up in exact match.

    They must keep up with the first, which never stops, and as far as any can with the exact match
    of the `best_budget`. Loss alone would not do: an overconfident editor's is lowest if it hardly
    acts. Rows that a setting wins do not make up for those it loses, since of so many settings some
    win by chance. The first is taken only for a gain beyond chance, or one badly wrong row would
    turn the router off.
    """
    unstopped, *others = outcomes
    reachable = max(outcome.exact_match for outcome in (unstopped, *others))
    floor = max(unstopped.exact_match, min(best_budget, reachable)) - EXACT_MATCH_MARGIN

    def cheapest(among: Iterable[Outcome]) -> Outcome:
        return min(among, key=lambda outcome: float(outcome.costs.sum()), default=unstopped)

    if unstopped.exact_match < floor:
        return cheapest(outcome for outcome in others if outcome.exact_match >= floor)
    best = cheapest(o for o in others if o.rows_lost_to(unstopped) <= EXACT_MATCH_MARGIN)
    gains = best.costs - unstopped.costs
    return unstopped if gains.sum() > STANDARD_ERRORS * (gains - gains.mean()).norm() else best


def _outcome(rollout: Rollout, acts: Tensor, settings: dict[str, float]) -> Outcome:
    """The result if each token stops at the first step where `acts`, [tokens, steps], is False."""
    actions = (acts & rollout["is_open"][:, None]).cumprod(1).sum(1, keepdim=True)
    right, loss = (rollout[key].gather(1, actions)[:, 0] for key in ("right", "loss"))
    rows = rollout["row"][rollout["is_last"]]
    before_stop = actions[~rollout["is_last"]].float()
    return Outcome(
        settings,
        is_right=~torch.isin(rows, rollout["row"][~right]),
        losses=rollout["row"].bincount(loss.double())[rows],
        mean_actions=float(before_stop.sum()) / max(1, len(before_stop)),
        tokens=len(loss),
    )


def _sweep_threshold(rollout: Rollout, name: str) -> Iterator[Outcome]:
    signal = rollout[name]
    quantiles = signal[signal.isfinite()].quantile(torch.linspace(0, 1, _QUANTILES))
    for threshold in (0.0, *(float(f"{value:.4g}") for value in quantiles.tolist())):
        yield _outcome(rollout, signal >= threshold, {f"{name}_threshold": threshold})


def _without_rows(rollout: Rollout, seen: NDArray[np.bool_] | None) -> Rollout:
    if seen is None or seen.all():
        return rollout
    is_kept = ~torch.from_numpy(seen)[rollout["row"]]
    return {key: tokens[is_kept] for key, tokens in rollout.items()}


def _best_budget(rollout: Rollout) -> float:
    """The highest exact match of any fixed budget."""
    steps = torch.arange(MAX_BUDGET)
    return max(_outcome(rollout, steps <= last, {}).exact_match for last in range(MAX_BUDGET))


def _depth_matters(rollout: Rollout) -> bool:
    after_one_action = _outcome(rollout, torch.arange(MAX_BUDGET) < 1, {}).exact_match
    return _best_budget(rollout) - after_one_action > _DEPTH_MATTERS


def _sweep_penalties(rollout: Rollout, is_patient: bool) -> Iterator[Outcome]:
    mean, spread, best = (rollout[key].unbind(1) for key in ("mean", "spread", "best"))
    forecasts = [Forecast(*step) for step in zip(mean, spread, best, strict=True)]
    for cost, caution in [_NEVER_STOP, *product(LAMBDAS, KAPPAS)]:
        if is_patient and (cost > ACTION_PRICE or caution > 0):
            continue
        worth = [f.worth(best[n], MAX_BUDGET - n, cost, caution) for n, f in enumerate(forecasts)]
        settings = {"value_lambda": cost, "value_kappa": caution}
        yield _outcome(rollout, torch.stack(worth, 1) > 0, settings)
