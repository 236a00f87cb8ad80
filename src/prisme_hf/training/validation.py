"""Checks on validation rows, and what they decide: when to stop, and which weights to keep."""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.rows import Indices, TokenBatch, TokenRows
from ..ranks import map_shared
from .sampled_softmax import HeadSampler
from .teacher_forcing import score_tokens

# Below this, as with long answers, exact match moves mostly by chance, and the loss decides.
_TELLING_EXACT_MATCH = 0.05
_HOPELESS_RISE = 1.1  # of the loss, over its lowest
NEAR_THE_CEILING = 0.9  # an exact match past which a falling loss is mostly confidence
_CLEAR_FALL = 0.85  # of the loss, to this share of its lowest


class Check(TypedDict):
    step: int
    exact_match: float  # teacher-forced, which equals greedy decoding
    loss: float  # per answer token
    core_seconds: float  # of training so far


@torch.no_grad()
def validation_scores(
    lm: PreTrainedModel,
    rows: TokenRows,
    scored_states: Callable[[TokenBatch], Tensor],
    narrow: Callable[[TokenBatch], TokenBatch] = lambda batch: batch,
    batch_tokens: int = 1024,
    sampler: HeadSampler | None = None,
) -> tuple[float, float]:
    """(exact match, loss). `scored_states` gives what the head reads at a batch's answers.

    `narrow` may leave only some of a batch's answer tokens to be scored.
    """

    def run(group: Indices) -> tuple[int, float, int]:
        batch = narrow(rows.batch(group).to(lm.device))
        head = sampler(rows[group]) if sampler else None
        losses, right = score_tokens(lm, scored_states(batch), batch.targets[batch.scored], head)
        wrong_rows = batch.scored.nonzero()[~right, 0].unique()
        return len(group) - len(wrong_rows), float(losses.sum()), len(losses)

    correct, losses, tokens = zip(*map_shared(run, rows.by_length(batch_tokens)), strict=True)
    return sum(correct) / len(rows), sum(losses) / sum(tokens)


def best_check(checks: Sequence[Check]) -> Check:
    """By exact match first: it often goes on rising while overconfidence raises the loss."""
    return max(checks, key=lambda check: (_exact_match(check), -check["loss"]))


def latest_good_check(checks: Sequence[Check], rows: int) -> Check:
    """The last whose exact match is within a standard error of the best, on so many rows."""
    best = best_check(checks)
    if not (top := _exact_match(best)):
        return best
    floor = top - math.sqrt(top * (1 - top) / rows)
    return next(check for check in reversed(checks) if check["exact_match"] >= floor)


def has_stalled(checks: Sequence[Check], patience: int) -> bool:
    """Whether none of the last `patience` checks set a record, in exact match or in loss."""
    earlier = checks[:-patience]
    recent = checks[-patience:]
    return bool(earlier) and (
        max(map(_exact_match, recent)) <= max(map(_exact_match, earlier))
        and min(check["loss"] for check in recent) >= min(check["loss"] for check in earlier)
    )


def has_levelled_off(checks: Sequence[Check], least_gain: float) -> bool:
    """Whether the last quarter of the steps, and at least two checks, brought next to nothing."""
    recent = max(2, sum(check["step"] > 0.75 * checks[-1]["step"] for check in checks))
    if not (earlier := checks[:-recent]):
        return False
    best = max(map(_exact_match, earlier))
    lowest = min(check["loss"] for check in earlier)
    is_loss_falling = min(check["loss"] for check in checks) <= _CLEAR_FALL * lowest
    is_gaining = max(map(_exact_match, checks)) >= best + least_gain
    return not (is_gaining or (is_loss_falling and best < NEAR_THE_CEILING))


def is_past_its_best(checks: Sequence[Check]) -> bool:
    """Whether the loss alone decides, and has climbed too far for a decay to bring it back."""
    losses = [check["loss"] for check in checks]
    is_climbing = len(losses) >= 3 and losses[-3] < losses[-2] < losses[-1]
    is_hopeless = is_climbing and losses[-1] > _HOPELESS_RISE * min(losses)
    return is_hopeless and not any(map(_exact_match, checks))


def _exact_match(check: Check) -> float:
    return check["exact_match"] if check["exact_match"] >= _TELLING_EXACT_MATCH else 0
