"""What `--dry-run` foresees."""

import pytest
from support import SMALL_RUN

from prisme_hf.config.loading import load_config
from prisme_hf.methods.registry import spec_of
from prisme_hf.runs.plan import plan, planned_states
from prisme_hf.runs.run import run_study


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


def test_planned_steps_and_parameters_are_those_of_a_run(tmp_path):
    settings = ["systems=[frozen,prisme,lora-tuned]", "seeds=[1]", "data.adapter_items=32"]
    config = load_config(SMALL_RUN[0], [*SMALL_RUN[1:], *settings, "lora_tuned.max_epochs=1"])
    records = {
        record["system"]: record for record in run_study(config, tmp_path).results["systems"]
    }
    for name in ("prisme", "lora-tuned"):
        assert spec_of(name).cost(config).parameters == records[name]["added_parameters"]
    steps = sum(records["prisme"]["stages"][part]["steps"] for part in ("B", "marks"))
    assert spec_of("prisme").cost(config).steps == steps
