"""One system's answer to one example, and the score of many."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ..inference.confidence import calibration_error
from ..inference.system import Dial
from ..tasks.metrics import is_match, macro_f1, span_scores, token_f1
from .statistics import share_interval

SPAN_SCORES = ("span_exact_match", "span_f1")


@dataclass(frozen=True)
class Prediction:
    id: str
    text: str | None  # as generated; None for plain text, which has only a loss
    prediction: str | None  # the final answer found in it
    answer: str | None
    loss: float | None  # the reference answer's, per token, the stop token included
    tokens: int = 0  # generated before the stop token
    actions: int = 0  # spent on those
    stop_actions: int | None = None  # spent on the stop token; None if none came
    cut_short: bool = False
    loss_without_stop: float | None = None
    probability: float | None = None  # that it is right; without a scaling, the model's own

    @property
    def correct(self) -> bool:
        return is_match(self.prediction, self.answer)


Predictions = Mapping[Dial, Sequence[Prediction]]
Score = dict[str, Any]  # one of `rows` in results: a system, its dial, a seed, a split and figures


def is_oracle(router: str) -> bool:
    """Its predictions saw the target, so they are ceilings and never results."""
    return router.startswith("oracle")


def summarise(
    predictions: Sequence[Prediction],
    has_labels: bool = False,
    questions: Mapping[str, Hashable] | None = None,
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> Score:
    """Actions are per generated token. A figure that the predictions cannot give is None.

    `questions`, by id, are equal for copies of a row, which do not narrow the interval. For a task
    of spans, `aliases` has each row's other right answers, and SQuAD's scores are added.
    """
    losses = [p.loss for p in predictions if p.loss is not None]
    summary = {"items": len(predictions), "loss": fmean(losses) if losses else None}
    if not (asked := [p for p in predictions if p.answer is not None]):
        return summary | {"exact_match": None, "mean_actions": None}
    correct = sum(p.correct for p in asked)
    copies = Counter(questions[p.id] if questions else p.id for p in asked)
    low, high = share_interval(correct / len(asked), copies.values())
    tokens = sum(p.tokens for p in asked)
    actions = sum(p.actions for p in asked)
    stops = [p.stop_actions for p in asked if p.stop_actions is not None]
    if has_labels:
        summary["macro_f1"] = macro_f1([p.prediction for p in asked], [p.answer for p in asked])
    if aliases is not None:
        pairs = [span_scores(p.prediction, [str(p.answer), *aliases[p.id]]) for p in asked]
        summary |= zip(SPAN_SCORES, map(fmean, zip(*pairs, strict=True)), strict=True)
    if any(p.probability is not None for p in asked):
        probabilities = [p.probability or 0 for p in asked]
        summary["calibration_error"] = calibration_error(probabilities, [p.correct for p in asked])
    return summary | {
        "exact_match": correct / len(asked),
        "exact_match_low": low,
        "exact_match_high": high,
        "token_f1": fmean(token_f1(p.prediction, p.answer) for p in asked),
        "mean_actions": actions / max(1, tokens),
        "mean_actions_with_eos": (actions + sum(stops)) / max(1, tokens + len(stops)),
        "cut_short": fmean(p.cut_short for p in asked),
    }
