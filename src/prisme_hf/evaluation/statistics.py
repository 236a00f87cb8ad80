"""Intervals: over items within a seed, across seeds, and over both at once."""

import math
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from ..errors import PrismeError

CONFIDENCE = 0.95
RESAMPLES = 10_000
_RESAMPLED_VALUES = 5_000_000  # held at once

ByItem = Mapping[Any, float] | ArrayLike


@dataclass(frozen=True)
class Interval:
    """A mean and its 95 % interval. Without one, the bounds are None and `note` says why."""

    mean: float
    low: float | None
    high: float | None
    count: int
    sd: float | None = None
    note: str | None = None

    def format(self, scale: float = 1, digits: int = 1) -> str:
        mean = f"{self.mean * scale:+.{digits}f}"
        if self.low is None or self.high is None:
            return f"{mean} ({self.note})"
        return f"{mean} [{self.low * scale:+.{digits}f}, {self.high * scale:+.{digits}f}]"

    def __str__(self) -> str:
        return self.format(digits=4)


def paired_bootstrap(
    a: ByItem, b: ByItem, *, seed: int = 0, resamples: int = RESAMPLES
) -> Interval:
    """The mean of a - b over items, with a percentile bootstrap interval.

    Mappings (and pandas Series) from item id to score are paired by id; sequences by position.
    """
    differences = _paired_differences(a, b)
    mean = float(differences.mean())
    count = len(differences)
    if count == 1:
        return Interval(mean, None, None, count, note="one item gives no interval")
    if np.ptp(differences) == 0:
        return Interval(mean, mean, mean, count, 0.0)
    low, high = stats.bootstrap(
        (differences,),
        np.mean,
        n_resamples=resamples,
        batch=max(1, _RESAMPLED_VALUES // count),
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(seed),
    ).confidence_interval
    return Interval(mean, float(low), float(high), count, float(differences.std(ddof=1)))


def seed_interval(differences: ArrayLike) -> Interval:
    """The mean of one difference per seed, with its SD and t-interval."""
    values = _finite(differences, "differences")
    mean = float(values.mean())
    count = len(values)
    if count == 1:
        return Interval(mean, None, None, count, note="one seed gives no interval across seeds")
    sd = float(values.std(ddof=1))
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)) * sd / math.sqrt(count)
    return Interval(mean, mean - half, mean + half, count, sd)


def crossed_interval(a: ArrayLike, b: ArrayLike, clusters: ArrayLike | None = None) -> Interval:
    """The mean of a - b, each [seeds, items], with an interval for new seeds and new items alike.

    The variance is that of the items' differences, plus what each system's seeds add to it. A
    system with one seed adds nothing, so its own training noise is not covered. Items in one of
    the `clusters`, such as copies of a row, count as one draw.
    """
    tables = [np.asarray(scores, dtype=np.float64) for scores in (a, b)]
    if clusters is not None:
        tables = [_by_cluster(table, clusters) for table in tables]
    by_item = _paired_differences(*(table.mean(0) for table in tables))
    mean = float(by_item.mean())
    items = len(by_item)
    if items == 1:
        return Interval(mean, None, None, items, note="one item gives no interval")
    variance = by_item.var(ddof=1) / items
    doubt = variance**2 / (items - 1)  # about the variance itself, by Satterthwaite's rule
    for table in (table for table in tables if len(table) > 1):
        seeds = len(table)
        between_seeds = table.mean(1).var(ddof=1) / seeds
        # Noise of one seed on one item shows in both variances, and must count only once.
        noise = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        counted_twice = np.square(noise).sum() / ((seeds - 1) * (items - 1) * seeds * items)
        variance += max(0, between_seeds - counted_twice)
        doubt += between_seeds**2 / (seeds - 1)
    freedom = variance**2 / doubt if doubt else 1
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, max(1, freedom))) * math.sqrt(variance)
    return Interval(mean, mean - half, mean + half, items, float(by_item.std(ddof=1)))


def _by_cluster(table: NDArray[np.float64], clusters: ArrayLike) -> NDArray[np.float64]:
    """[seeds, items] to [seeds, clusters]: the same means, with their cluster-robust variance."""
    _, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    means = table.mean(1, keepdims=True)
    residuals = np.stack([np.bincount(members, row) for row in table - means])
    return means + residuals / sizes.mean()


def median_interval(values: ArrayLike) -> Interval:
    """The median (as `mean`), between the order statistics that hold it with 95 % confidence."""
    array = _finite(values, "values")
    middle = float(np.median(array))
    low, high = stats.quantile_test(array, q=middle).confidence_interval(CONFIDENCE)
    if np.isnan(low) or np.isnan(high):
        return Interval(middle, None, None, len(array), note="too few items for an interval")
    return Interval(middle, float(low), float(high), len(array))


def share_interval(share: float, cluster_sizes: Collection[int]) -> tuple[float, float]:
    """Wilson's interval for one system's accuracy, at Kish's effective number of items."""
    count = sum(cluster_sizes) ** 2 / sum(size**2 for size in cluster_sizes)
    spread = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) ** 2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return (centre - half if share > 0 else 0.0), (centre + half if share < 1 else 1.0)


def _paired_differences(a: ByItem, b: ByItem) -> NDArray[np.float64]:
    first, second = _by_id(a), _by_id(b)
    if (first is None) != (second is None):
        raise PrismeError("give both systems' scores with item ids, or neither")
    if first is not None and second is not None:
        if unpaired := first.keys() ^ second.keys():
            example = min(map(repr, unpaired))
            raise PrismeError(f"item ids differ: {len(unpaired)} unpaired, such as {example}")
        ids = sorted(first, key=repr)
        a, b = [first[i] for i in ids], [second[i] for i in ids]
    left, right = _finite(a, "a"), _finite(b, "b")
    if len(left) != len(right):
        raise PrismeError(f"paired scores differ in length: {len(left)} and {len(right)}")
    return left - right


def _by_id(scores: Any) -> dict[Hashable, float] | None:
    if not hasattr(scores, "items"):
        return None
    by_id = dict(scores.items())
    if len(by_id) != len(scores):
        raise PrismeError("item ids repeat, so scores cannot be paired")
    return by_id


def _finite(values: Any, name: str) -> NDArray[np.float64]:
    array = np.asarray(values, dtype=np.float64)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise PrismeError(f"{name} must be a flat, non-empty sequence of finite numbers")
    return array
