"""What `--dry-run` foresees."""

import pytest
from support import SMALL_RUN

from prisme_hf.config.loading import load_config
from prisme_hf.study.plan import plan, planned_states


@pytest.mark.parametrize("taps", [1, 4])
def test_stored_states_take_two_bytes_for_each_channel_of_each_tap(taps):
    overrides = [f"editor.taps={taps}", "systems=[frozen,prisme]", "states_cap_gb=10000"]
    config = load_config("cpu", overrides)
    table = plan(config)
    (row,) = (dict(zip(table.columns, r, strict=True)) for r in table.rows if "stored states" in r)
    size = 2 * taps * config.backbone.width * int(row["tokens"].replace(",", ""))
    assert row["disk"] == f"{size / 1e9:.2f} GB" != "0.00 GB"


def test_the_plan_is_near_what_a_run_stores(prisme, tmp_path):
    stages = [word for stage in ("data", "A", "B") for word in ("--stage", stage)]
    prisme("run", *SMALL_RUN, "backbone.layers=4", *stages, "--out", tmp_path)
    stored = sum(path.stat().st_size for path in tmp_path.glob("states/*"))
    # Only the length of an item is a guess.
    assert stored == pytest.approx(1e9 * planned_states(load_config(tmp_path))[1], rel=0.3)
