"""What has been released keeps working. Add to these lists and fixtures; never edit them."""

import inspect
import json
import shutil

import pytest
import torch
from peft import PeftModel
from support import ROOT, assert_close, flags_of
from transformers import AutoModelForCausalLM

import prisme_hf
from prisme_hf.evaluation.system import load_system

FORMAT_1 = ROOT / "tests/fixtures/format-1"
PUBLIC = json.loads((ROOT / "tests/fixtures/public.json").read_text())


def parameters_of(name):
    thing = prisme_hf
    for part in name.split("."):
        thing = getattr(thing, part)
    return list(inspect.signature(thing).parameters)


def test_the_public_names():
    assert prisme_hf.__all__ == PUBLIC["names"]
    assert all(getattr(prisme_hf, name) for name in PUBLIC["names"])


@pytest.mark.parametrize(("name", "pinned"), PUBLIC["parameters"].items())
def test_parameters_stay_in_their_order(name, pinned):
    assert [parameter for parameter in parameters_of(name) if parameter in pinned] == pinned


@pytest.mark.parametrize(("command", "pinned"), PUBLIC["flags"].items())
def test_flags_stay(command, pinned):
    assert set(pinned) <= set(flags_of(command))


@pytest.mark.parametrize("form", ["checkpoint", "adapter"])
def test_format_1_weights_give_the_logits_that_they_gave(form):
    if form == "checkpoint":
        model = load_system(FORMAT_1 / "run/seed-1/prisme").model
    else:
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(FORMAT_1 / "run/backbone"), FORMAT_1 / "adapter"
        )
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    for router, logits in expected["logits"].items():
        output = model(input_ids=torch.tensor([expected["ids"]]), router=router, budget=8)
        assert_close(output.logits[0, -1, : len(logits)], torch.tensor(logits))


def test_a_format_1_run_opens_whole(prisme, tmp_path):
    run = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    before = json.loads((run / "results.json").read_text())["rows"]
    (run / "predictions/dev_iid/prisme.seed-1.jsonl").unlink()
    prisme("run", run)
    after = json.loads((run / "results.json").read_text())["rows"]
    assert len(after) == len(before)
    for old, new in zip(before, after, strict=True):
        for key, value in old.items():
            assert new[key] == (
                pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
            )
