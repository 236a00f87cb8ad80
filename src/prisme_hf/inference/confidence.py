"""The probability that an answer is right: Platt scaling of the model's own, and its error."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy import optimize, special

from .decoding import IDENTITY, Scaling, logit

_BINS = 10
_DRAWS = 200
_LEAST_SLOPE = 0.01  # so that a likelier answer never gets a lower probability
_PRIOR_SD = np.array([1.0, 3.0])  # of the slope and the intercept, which decide on few rows


def fit_scaling(probabilities: Sequence[float], are_right: Sequence[bool]) -> Scaling:
    """From a model's own probabilities of its answers, on rows that it was not trained on."""
    logits = np.array([logit(math.log(max(p, math.ulp(0)))) for p in probabilities])
    right = np.array(are_right, bool)
    # Platt's targets: a hundred right answers do not show that the next one is certain.
    targets = np.where(right, (right.sum() + 1) / (right.sum() + 2), 1 / ((~right).sum() + 2))

    def loss(scaling: np.ndarray) -> float:
        scaled = scaling[0] * logits + scaling[1]
        penalty = np.square((scaling - IDENTITY) / _PRIOR_SD).sum() / 2
        return float((special.softplus(scaled) - targets * scaled).sum() + penalty)

    slope, intercept = optimize.minimize(
        loss, IDENTITY, bounds=[(_LEAST_SLOPE, None), (None, None)]
    ).x
    return round(float(slope), 4), round(float(intercept), 4)


def calibration_error(probabilities: Sequence[float], are_right: Sequence[bool]) -> float:
    """The expected calibration error, over ten bins of equal width."""
    claimed = np.array(probabilities, float)
    bins = np.minimum(claimed * _BINS, _BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, claimed - np.array(are_right))).sum() / len(claimed))


def error_by_chance(probabilities: Sequence[float]) -> float:
    """The calibration error to expect if these are exactly true. On 100 rows it can be 0.1."""
    draws = np.random.default_rng(0).random((_DRAWS, len(probabilities))) < np.array(probabilities)
    return fmean(calibration_error(probabilities, are_right) for are_right in draws)
