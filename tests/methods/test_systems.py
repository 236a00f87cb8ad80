import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file
from support import ROOT, SMALL_RUN, results

from prisme_hf import PrismeError, SystemSpec, register_system
from prisme_hf.inference.loading import load_system
from prisme_hf.methods.registry import SYSTEMS


def test_systems_share_their_stream_and_their_size(study):
    systems = {(record["system"], record["seed"]): record for record in results(study)["systems"]}
    adapters = ("prisme", "dense", "recurrent", "lora", "continued")
    streams = [
        {systems[name, seed]["stages"]["B"]["stream_hash"] for name in adapters} for seed in (1, 2)
    ]
    assert len(streams[0]) == len(streams[1]) == 1 and streams[0] != streams[1]
    assert (
        len({systems[name, 0]["stages"]["A"]["stream_hash"] for name in ("frozen", "matched")}) == 1
    )
    for key in (("matched", 0), ("dense", 1), ("recurrent", 1), ("lora", 1)):
        assert systems[key]["added_parameters"] == pytest.approx(
            systems["prisme", 1]["added_parameters"], rel=0.02
        )


def test_each_system_loads_alone(study, tmp_path):
    for folder in (study / "backbone", *study.glob("seed-2/*/")):
        system = load_system(shutil.copytree(folder, tmp_path / folder.name))
        assert system.thinks == (folder.name in ("prisme", "dense", "recurrent"))
    frozen = load_file(study / "backbone/model.safetensors")
    inside = load_file(study / "seed-1/prisme/model.safetensors")
    assert all(inside[f"backbone.{name}"].equal(weight) for name, weight in frozen.items())


def test_a_plugins_system_is_trained_scored_and_judged(prisme, tmp_path):
    study = ["run", *SMALL_RUN, "systems=[frozen,prisme,dora]", "--out", tmp_path]
    with mock.patch.dict(SYSTEMS):
        prisme(*study, refused="unknown system 'dora'")
        prisme(*study, "--plugin", ROOT / "examples/dora_system.py")
    before = results(tmp_path)
    records = {record["system"]: record for record in before["systems"]}
    assert len({records[name]["stages"]["B"]["stream_hash"] for name in ("prisme", "dora")}) == 1
    losses = {row["system"]: row["loss"] for row in before["rows"] if row["split"] == "dev_iid"}
    assert losses["dora"] != losses["frozen"] and records["dora"]["added_parameters"] > 0
    prisme("report", tmp_path)  # without the plugin
    assert results(tmp_path) == before and "dora" in {v["comparator"] for v in before["verdicts"]}


def test_a_systems_name_cannot_be_taken_or_leave_its_folder():
    for name, message in (("lora", "already named"), ("../up", "letters, digits")):
        with pytest.raises(PrismeError, match=message):
            register_system(type("Mine", (SystemSpec,), {"name": name}))


def test_a_pretrained_backbone_gets_adapters(prisme, base, tmp_path):
    settings = ["systems=[frozen,prisme,lora,lora-time]", f"backbone.pretrained={base}"]
    prisme("run", *SMALL_RUN, *settings, "seeds=[1,2]", "--out", tmp_path)
    assert not list((tmp_path / "backbone").glob("*.safetensors"))
    assert all(
        (tmp_path / "seed-1" / name / "adapter_config.json").exists()
        for name in ("prisme", "lora-time")
    )
    stages = {(r["system"], r["seed"]): r["stages"] for r in results(tmp_path)["systems"]}
    assert stages["prisme", 2]["states"] == stages["prisme", 1]["states"]
    assert stages["prisme", 2]["states"]["seconds"] > 0
    allowed = sum(stage["seconds"] for stage in stages["prisme", 2].values())
    pace = stages["lora", 2]["B"]["steps"] / stages["lora", 2]["B"]["seconds"]
    assert stages["lora-time", 2]["B"]["steps"] == round(allowed * pace)
