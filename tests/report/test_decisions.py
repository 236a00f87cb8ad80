"""Every rule, on both sides of each threshold."""

import pytest

from prisme_hf import seed_interval
from prisme_hf.evaluation.statistics import Interval
from prisme_hf.report import decisions
from prisme_hf.report.plots import frontier


def between(low, high):
    return Interval((low + high) / 2, low, high, 5)


@pytest.mark.parametrize(
    ("quality", "latency", "status"),
    [
        ((0.02, 0.04), 1.10, "supported"),
        ((0.02, 0.039), 1.10, "null"),
        ((0.02, 0.04), 1.101, "null"),
        ((0.001, 0.10), 1.0, "supported"),
        ((0.0, 0.10), 1.0, "null"),
        ((-0.009, 0.01), 0.80, "supported"),
        ((-0.010, 0.01), 0.80, "null"),
        ((-0.009, 0.01), 0.801, "null"),
        ((-0.05, -0.001), 1.0, "refuted"),
        ((-0.05, 0.0), 1.0, "null"),
    ],
)
def test_meaningful_effect(quality, latency, status):
    assert (
        decisions.meaningful_effect(between(*quality), between(latency, latency)).status == status
    )


@pytest.mark.parametrize(
    ("quality", "latency", "status"),
    [
        ((0.001, 0.02), (0.9, 1.1), "supported"),
        ((0.0, 0.02), (0.9, 1.1), "null"),
        ((0.001, 0.02), (0.9, 1.11), "null"),
        ((-0.009, 0.02), (0.9, 0.99), "supported"),
        ((-0.010, 0.02), (0.9, 0.99), "null"),
        ((-0.009, 0.02), (0.9, 1.0), "null"),
        ((-0.02, -0.001), (0.9, 1.1), "refuted"),
        ((-0.02, 0.009), (1.01, 1.1), "refuted"),
        ((-0.02, 0.010), (1.01, 1.1), "null"),
    ],
)
def test_dominance(quality, latency, status):
    assert decisions.dominance(between(*quality), between(*latency)).status == status


@pytest.mark.parametrize(
    ("loss", "status"),
    [(3.03, "supported"), (3.031, "refuted"), (2.97, "supported"), (2.969, "refuted")],
)
def test_preservation(loss, status):
    assert decisions.preservation(loss, 3.0).status == status


@pytest.mark.parametrize(
    ("loss", "status"),
    [((-2, -1e-3), "supported"), ((-2, 0), "null"), ((0, 2), "null"), ((1e-3, 2), "refuted")],
)
def test_routing(loss, status):
    assert decisions.routing(between(*loss)).status == status


def test_one_seed_or_no_latency_withholds():
    alone, clear = seed_interval([0.5]), between(0.4, 0.6)
    for rule in (decisions.meaningful_effect, decisions.dominance):
        assert rule(alone, between(1, 1)).status == rule(clear, None).status == "withheld"
    assert decisions.routing(alone).status == "withheld"


@pytest.mark.parametrize("other", ["supported", "null", "refuted", "withheld"])
def test_a_claim_needs_both_settings(other):
    each = [decisions.Decision("supported", ""), decisions.Decision(other, "")]
    assert decisions.against_all(each).status == decisions.against_all(each[::-1]).status == other


def test_the_frontier():
    assert frontier([(2, 50), (1, 30), (3, 50), (1, 20), (4, 60), (1.5, 10)]) == [
        (1, 30),
        (2, 50),
        (4, 60),
    ]
