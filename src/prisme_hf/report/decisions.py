"""The pre-registered decision rules, as pure functions of measured intervals."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..evaluation.statistics import Interval

MEANINGFUL_GAIN = 0.03
MAX_LATENCY_RATIO = 1.10
FASTER_LATENCY_RATIO = 0.80
NON_INFERIORITY = -0.01
PRESERVATION = 0.01
_ROUNDING = 1e-12  # a value exactly at a threshold meets it
# The lock hashes this text. Whoever changes how comparators are picked must change it too.
COMPARATOR_RULE = (
    "Each comparator is met at the setting that was best on calibration, and at the one with "
    "PRISME's own budget and, if it has it, router. A claim must hold against both."
)

Status = Literal["supported", "null", "refuted", "withheld"]


class Decision(NamedTuple):
    status: Status
    reason: str


def meaningful_effect(quality: Interval, latency: Interval | None) -> Decision:
    """`quality` is PRISME minus the comparator across seeds; `latency` is their ratio."""
    if quality.low is None or quality.high is None:
        return Decision("withheld", str(quality.note))
    if latency is None:
        return Decision("withheld", "latency was not measured")
    is_gain = quality.mean >= MEANINGFUL_GAIN - _ROUNDING and quality.low > 0
    if is_gain and latency.mean <= MAX_LATENCY_RATIO + _ROUNDING:
        return Decision("supported", "3 points better, at no more than 10 % more latency")
    if latency.mean <= FASTER_LATENCY_RATIO + _ROUNDING and quality.low > NON_INFERIORITY:
        return Decision("supported", "20 % faster, at non-inferior accuracy")
    if quality.high < 0:
        return Decision("refuted", "the comparator is more accurate")
    if is_gain:
        return Decision("null", "3 points better, but more than 10 % slower")
    return Decision("null", "neither 3 points better nor 20 % faster at non-inferior accuracy")


def dominance(quality: Interval, latency: Interval | None) -> Decision:
    if quality.low is None or quality.high is None:
        return Decision("withheld", str(quality.note))
    if latency is None or latency.low is None or latency.high is None:
        return Decision("withheld", "latency has no interval")
    if quality.low > 0 and latency.mean <= 1:
        return Decision("supported", "more accurate, at no more latency")
    if latency.high < 1 and quality.low > NON_INFERIORITY:
        return Decision("supported", "faster, at non-inferior accuracy")
    if quality.high < 0 and latency.mean >= 1:
        return Decision("refuted", "the comparator is more accurate, at no more latency")
    if latency.low > 1 and quality.high < -NON_INFERIORITY:
        return Decision("refuted", "the comparator is faster, at non-inferior accuracy")
    return Decision("null", "neither dominates")


def against_all(each: Sequence[Decision]) -> Decision:
    """One decision from those against each of a comparator's settings: the least favourable."""
    order = ("withheld", "refuted", "null", "supported")
    return min(each, key=lambda decision: order.index(decision.status))


def preservation(zero_budget: float, frozen: float) -> Decision:
    """H5, from two cross-entropies."""
    if abs(zero_budget - frozen) <= PRESERVATION * frozen + _ROUNDING:
        return Decision("supported", "within 1 %, which holds by construction")
    return Decision("refuted", "more than 1 % apart")


def routing(loss: Interval) -> Decision:
    """H3. `loss` is the controller's minus the best schedule's, at matched extra operations."""
    if loss.low is None or loss.high is None:
        return Decision("withheld", str(loss.note))
    if loss.high < 0:
        return Decision("supported", "the controller's loss is lower")
    if loss.low > 0:
        return Decision("refuted", "the schedule's loss is lower")
    return Decision("null", "the controller's loss lies within the schedule's interval")
