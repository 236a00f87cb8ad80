"""What `--dry-run` foresees."""

import pytest

from prisme_hf.config.loading import load_config
from prisme_hf.study.plan import plan


@pytest.mark.parametrize("taps", [1, 4])
def test_stored_states_take_two_bytes_for_each_channel_of_each_tap(taps):
    overrides = [f"editor.taps={taps}", "systems=[frozen,prisme]", "states_cap_gb=10000"]
    config = load_config("cpu", overrides)
    table = plan(config)
    (row,) = (dict(zip(table.columns, r, strict=True)) for r in table.rows if "stored states" in r)
    size = 2 * taps * config.backbone.width * int(row["tokens"].replace(",", ""))
    assert row["disk"] == f"{size / 1e9:.2f} GB" != "0.00 GB"
