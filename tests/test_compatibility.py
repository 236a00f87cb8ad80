"""What has been released keeps working. Add to these lists and fixtures; never edit them."""

import inspect
import json
import shutil

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from support import ROOT, assert_close, flags_of, read_jsonl
from transformers import AutoModelForCausalLM

import prisme_hf
from prisme_hf.config.loading import load_config
from prisme_hf.config.study import StudyConfig
from prisme_hf.data.corpus import open_part
from prisme_hf.migrate import migrate
from prisme_hf.protocol.seal import Protocol
from prisme_hf.scoring.loading import load_system

FORMAT_1 = ROOT / "tests/fixtures/format-1"
PUBLIC = json.loads((ROOT / "tests/fixtures/public.json").read_text())
EXPECTED = json.loads((FORMAT_1 / "expected-more.json").read_text())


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
        assert_keeps(old, new)


def assert_keeps(old, new, tolerance=1e-3):
    for key, value in old.items():
        assert new[key] == (
            pytest.approx(value, rel=tolerance) if isinstance(value, float) else value
        )


def assert_gives(folder, logits_by_router):
    model = load_system(folder).model
    for router, logits in logits_by_router.items():
        output = model(input_ids=torch.tensor([EXPECTED["ids"]]), router=router, budget=8)
        assert_close(output.logits[0, -1, : len(logits)], torch.tensor(logits))


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_format_1_controls_give_the_logits_that_they_gave(kind, tmp_path):
    folder = shutil.copytree(FORMAT_1 / kind, tmp_path / kind)
    shutil.copytree(FORMAT_1 / "stopped/data/corpus/tokenizer", folder, dirs_exist_ok=True)
    assert_gives(folder, EXPECTED[kind])


def test_a_format_1_run_goes_on_from_half_way_and_through_its_protocol(prisme, tmp_path):
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    protocol = shutil.copytree(FORMAT_1 / "protocol", tmp_path / "protocol")
    assert "resuming after step 6" in prisme("run", run).err
    assert_gives(run / "seed-1/prisme", EXPECTED["finished"])
    rows = json.loads((run / "results.json").read_text())["rows"]
    for old, new in zip(EXPECTED["finished_rows"], rows, strict=True):
        assert_keeps(old, new, tolerance=0.02)  # training at this rate magnifies rounding

    prisme("run", run, "--test", "--system", "prisme", "--protocol", protocol)
    results = json.loads((run / "results.json").read_text())
    assert not results["exploratory"] and len(results["deviations"]) == 1
    said = prisme("protocol", "deviate", run, "--reason", "None.", "--protocol", protocol).out
    assert "no hashed input" in said


def test_a_format_1_corpus_opens(tmp_path):
    corpus = FORMAT_1 / "stopped/data/corpus"
    protocol = Protocol(shutil.copytree(FORMAT_1 / "protocol", tmp_path / "protocol"))
    for name, part in json.loads((corpus / "manifest.json").read_text())["parts"].items():
        assert len(open_part(corpus, name, protocol)) == part["tokens"] > 0


def test_a_format_1_fit_is_taken_up_without_training_again(tmp_path):
    out = shutil.copytree(FORMAT_1 / "fit", tmp_path / "fit")
    for path in out.rglob("*.json"):
        path.write_text(path.read_text().replace("/srv/format-1", str(FORMAT_1)))
    assert load_system(out).thinks and not load_system(out / "lora").thinks
    before = json.loads((out / "results.json").read_text())
    result = prisme_hf.fit(
        FORMAT_1 / "run/backbone", FORMAT_1 / "rows.jsonl", out, steps=8, batch_size=8,
        learning_rate=0.02, compare="lora", width=8, heads=2, head_size=4, controller_size=8,
    )  # fmt: skip
    for name in ("adapter_model.safetensors", "lora/adapter_model.safetensors"):
        torch.testing.assert_close(
            load_file(out / name), load_file(FORMAT_1 / "fit" / name), atol=0, rtol=0
        )
    for old, new in zip(before["rows"], result.rows, strict=True):
        assert_keeps(old, new)
    assert result.folder == out and result.seconds.keys() == before["seconds"].keys()
    assert result.lora_difference.mean == before["lora_difference"]["mean"]
    lines = (read_jsonl(folder / "predictions.jsonl") for folder in (FORMAT_1 / "fit", out))
    for old, new in zip(*lines, strict=True):
        assert_keeps(old, new)
    for path in (FORMAT_1 / "fit").glob("*.json"):
        assert (
            json.loads(path.read_text()).keys() <= json.loads((out / path.name).read_text()).keys()
        )


def test_migration_names_every_setting_that_format_1_did_not_store():
    """So a new setting, or a new default, cannot change what a stored config trains."""

    def keys(settings, prefix=""):
        for key, value in settings.items():
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    stored = yaml.safe_load((FORMAT_1 / "run/config.yaml").read_text())
    assert set(keys(migrate(stored))) == set(keys(StudyConfig().model_dump()))
    assert set(keys(stored)) < set(keys(migrate(stored)))


def test_presets_have_the_hashes_that_format_1_froze():
    frozen = json.loads((FORMAT_1 / "preset-hashes.json").read_text())
    for name, digest in frozen.items():
        preset = FORMAT_1 / "presets" / f"{name}.yaml"
        assert digest in load_config(preset, ["editor.prisme_format=1"]).digests()
        assert digest not in load_config(preset).digests()  # today it trains another editor
