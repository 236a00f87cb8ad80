"""Backbones that are quantised, or that a device map has offloaded in part."""

import json

import pytest
import torch
from support import EDITOR, assert_close, copy_task, randomised, some_ids, tiny_lm, write_jsonl
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import prisme_hf
from prisme_hf.inference.loading import is_quantised, load_lm, load_system
from prisme_hf.training.states import weights_digest

QUICK = {"steps": 2, "batch_size": 4, "max_new_tokens": 2, **EDITOR}


def offloaded(folder, scratch):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers.0": "cpu"}
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=scratch)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_quantised_backbone_is_fitted_matched_and_used(prisme, base, tmp_path, dtype):
    out = tmp_path / "out"
    prisme_hf.fit(base, copy_task(20), out, dtype=dtype, compare="lora", **QUICK)
    _, editor, lora = json.loads((out / "results.json").read_text())["systems"]
    assert lora["added_parameters"] == pytest.approx(editor["added_parameters"], rel=0.02)
    assert editor["added_parameters"] == sum(
        w.numel() for w in load_system(out).editor.parameters()
    )
    assert is_quantised(load_system(out).backbone)
    data = write_jsonl(tmp_path / "rows.jsonl", copy_task(3))
    prisme("generate", out, "Code:")
    prisme("predict", out, "--data", data, "--out", tmp_path / "a.csv")
    losses = []
    for flags in (["--dtype", "float32"], []):
        prisme("eval", out, "--eval-data", data, "--budget", 1, "--json", out / "e.json", *flags)
        losses.append(json.loads((out / "e.json").read_text())["rows"][0]["loss"])
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.2)


@pytest.mark.parametrize("loaded_by", ["us", "the user"])
def test_using_a_4_bit_backbone_changes_no_weight_and_stops_no_gradient(
    base, monkeypatch, loaded_by
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    if loaded_by == "us":
        lm = load_lm(base, "int4")
    else:
        four_bits = BitsAndBytesConfig(load_in_4bit=True)
        lm = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits)
    before = weights_digest(lm)
    model = randomised(lm, tuned=()) if loaded_by == "the user" else lm
    with torch.no_grad():
        model(some_ids(1, 5))
    states = torch.ones(1, lm.config.hidden_size, requires_grad=True)
    lm.model.layers[0].mlp(states).sum().backward()
    assert states.grad.any() and weights_digest(lm) == before


def test_a_model_that_was_given_quantised_stays_so(base, tmp_path):
    lm = load_lm(base, "int4")
    prisme_hf.fit(lm, copy_task(20), tmp_path, **QUICK)
    ids = some_ids(1, 5)
    with torch.no_grad():
        assert_close(load_system(tmp_path).model(ids, budget=0).logits, lm(ids).logits)


@pytest.mark.parametrize("form", ["model", "adapter"])
@torch.no_grad()
def test_an_offloaded_backbone_gives_the_same_logits(tmp_path, form):
    tiny_lm().save_pretrained(tmp_path / "lm")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "lm")
    spread = offloaded(tmp_path / "lm", tmp_path / "disk")
    assert spread.lm_head.weight.is_meta and weights_digest(spread) == weights_digest(whole)
    outputs = []
    for lm in (whole, spread):
        torch.manual_seed(0)
        model = randomised(lm, form, tuned=())
        ids = model.generate(input_ids=some_ids(1, 9), max_new_tokens=3, do_sample=False)
        outputs.append(model(input_ids=ids).logits)
    assert_close(*outputs)


def test_fit_takes_an_offloaded_backbone(base, tmp_path):
    prisme_hf.fit(offloaded(base, tmp_path / "disk"), copy_task(20), tmp_path / "out", **QUICK)
    assert load_system(tmp_path / "out").thinks and not (tmp_path / "out/base").exists()
