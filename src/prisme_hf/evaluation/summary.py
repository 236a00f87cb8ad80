"""From per-item predictions to one row of results."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

from .generation import Prediction
from .metric import ExactMatch
from .statistics import share_interval

_metric = cache(ExactMatch)


def summarise(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Actions are per generated token. A figure that the predictions cannot give is None."""
    losses = [p.loss for p in predictions if p.loss is not None]
    summary: dict[str, Any] = {"items": len(predictions), "loss": fmean(losses) if losses else None}
    if not (asked := [p for p in predictions if p.answer is not None]):
        return summary | {"exact_match": None}
    scores = _metric().compute(
        predictions=[p.prediction or "" for p in asked], references=[p.answer for p in asked]
    )
    low, high = share_interval(round(scores["exact_match"] * len(asked)), len(asked))
    tokens, actions = sum(p.tokens for p in asked), sum(p.actions for p in asked)
    stops = [p.stop_actions for p in asked if p.stop_actions is not None]
    return (
        summary
        | scores
        | {
            "exact_match_low": low,
            "exact_match_high": high,
            "mean_actions": actions / max(1, tokens),
            "mean_actions_with_eos": (actions + sum(stops)) / max(1, tokens + len(stops)),
            "cut_short": fmean(p.cut_short for p in asked),
        }
    )
