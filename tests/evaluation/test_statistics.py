import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from prisme_hf import ExactMatch, PrismeError, paired_bootstrap, seed_interval
from prisme_hf.evaluation.statistics import crossed_interval, share_interval


def test_the_bootstrap_covers_the_truth_95_times_in_100():
    rng, covered = np.random.default_rng(0), 0
    for seed in range(300):
        difficulty = rng.random(200)
        a, b = (rng.random(200) < 0.5 * difficulty + lift for lift in (0.4, 0.3))
        interval = paired_bootstrap(a, b, seed=seed, resamples=500)
        covered += interval.low <= 0.1 <= interval.high
    assert 0.91 <= covered / 300 <= 0.98


def test_the_seed_interval_covers_the_truth_95_times_in_100():
    intervals = map(seed_interval, np.random.default_rng(0).normal(2, 1, (1500, 5)))
    assert np.mean([i.low <= 2 <= i.high for i in intervals]) == pytest.approx(0.95, abs=0.015)


@given(st.dictionaries(st.text(max_size=3), st.tuples(st.booleans(), st.booleans()), min_size=2))
def test_items_are_paired_by_id_and_identical_systems_give_zero(scores):
    a, b = ({key: pair[side] for key, pair in scores.items()} for side in (0, 1))
    assert paired_bootstrap(a, b, resamples=50) == paired_bootstrap(
        a, dict(reversed(b.items())), resamples=50
    )
    same = paired_bootstrap(a, a)
    assert (same.mean, same.low, same.high) == (0, 0, 0)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ({"x": 1}, {"y": 1}, "ids differ"),
        ([1], [1, 0], "length"),
        ([], [], "non-empty"),
        ([np.nan], [1], "finite"),
    ],
)
def test_what_cannot_be_paired_is_refused(a, b, message):
    with pytest.raises(PrismeError, match=message):
        paired_bootstrap(a, b)


def test_one_seed_gives_no_interval_and_says_so():
    interval = seed_interval([0.3])
    assert (interval.mean, interval.low, interval.high) == (0.3, None, None)
    assert "one seed" in str(interval)


def test_exact_match_works_offline():
    scores = ExactMatch().compute(
        predictions=[" 7", "7.", "x", ""], references=["7", "7", "X", "1"]
    )
    assert scores == {"exact_match": 0.25}


@pytest.mark.parametrize(("seed_sd", "seeds"), [(0, 3), (0.3, 3), (0.3, 5), (1, 5)])
def test_the_crossed_interval_covers_new_seeds_and_new_items(seed_sd, seeds):
    """Two systems of equal skill, which differ in the items that they find hard."""
    rng = np.random.default_rng(0)

    def system(shared):
        skill = shared + rng.normal(size=200) + seed_sd * rng.normal(size=(seeds, 1))
        return skill + rng.logistic(size=skill.shape) > 0

    crossed = across_seeds = 0
    for _ in range(400):
        shared = rng.normal(size=200)
        a, b = system(shared), system(shared)
        interval = crossed_interval(a, b)
        crossed += interval.low <= 0 <= interval.high
        interval = seed_interval(a.mean(1) - b.mean(1))
        across_seeds += interval.low <= 0 <= interval.high
    assert 0.92 < crossed / 400 < 0.995
    assert seed_sd or across_seeds < crossed  # which leaves the items out


def test_with_one_seed_each_the_crossed_interval_is_the_paired_t_interval():
    a, b = np.random.default_rng(0).normal(size=(2, 1, 30))
    interval = crossed_interval(a, b)
    expected = stats.ttest_rel(a[0], b[0]).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(expected)


@given(st.integers(2, 30), st.integers(2, 9), st.randoms(use_true_random=False))
def test_copies_of_rows_change_no_interval(items, copies, rng):
    a, b = (np.array([[rng.random() < 0.6 for _ in range(items)] for _ in "12"]) for _ in "ab")
    once = crossed_interval(a, b)
    again = crossed_interval(np.tile(a, copies), np.tile(b, copies), [*range(items)] * copies)
    assert (again.mean, again.low) == pytest.approx((once.mean, once.low), abs=1e-9)
    exact = stats.binomtest(int(a[0].sum()), items).proportion_ci(0.95, "wilson")
    assert share_interval(a[0].mean(), [copies] * items) == pytest.approx(tuple(exact))
