import pandas as pd
import pytest

from prisme_hf.config.loading import load_config
from prisme_hf.report.scores import Condition, Scores
from prisme_hf.report.verdicts import standings

FROZEN = Condition("frozen", "none", 0)
LORA = Condition("lora-tuned", "none", 0)
OURS = Condition("prisme", "value", 8)
DENSE = Condition("dense", "value", 8)


@pytest.fixture
def standing():
    """Of a run under way: the dense editor's second seed is half scored, and it has no third."""
    flags = {
        (FROZEN, 0): "0000",
        (LORA, 1): "1100",
        (OURS, 1): "1111",
        (OURS, 2): "1110",
        (OURS, 3): "1100",
        (DENSE, 1): "1110",
        (DENSE, 2): "00",
    }
    frame = pd.DataFrame(
        condition._asdict() | {"seed": seed, "split": "test_iid", "id": item, "correct": int(flag)}
        for (condition, seed), row in flags.items()
        for item, flag in enumerate(row)
    )
    # The second seed was timed on a slower machine, and its controller stops later.
    milliseconds = {1: ([10, 10], [11, 11]), 2: ([50, 50, 50], [60, 60, 65])}
    timed = {
        seed: {"rows": [FROZEN._asdict() | {"item_ms": bare}, OURS._asdict() | {"item_ms": ours}]}
        for seed, (bare, ours) in milliseconds.items()
    }
    scores = Scores(load_config("replication"), True, "", frame, ["test_iid"], {}, {}, [], timed)
    return {Condition.of(row): row for row in standings(scores)}


@pytest.mark.parametrize(
    ("rival", "mean", "seeds"), [(FROZEN, 0.75, 3), (LORA, 0.25, 3), (DENSE, 0.25, 1)]
)
def test_a_lead_is_over_the_seeds_that_are_scored_alike(standing, rival, mean, seeds):
    lead = standing[rival]["lead"]
    assert (lead["mean"], lead["count"]) == (mean, seeds)
    assert standing[OURS]["lead"] is None


def test_latency_covers_every_timed_seed_and_a_merged_lora_takes_its_backbones(standing):
    assert [standing[c]["latency"] for c in (LORA, OURS, DENSE)] == [1.0, 1.2, None]
