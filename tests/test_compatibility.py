"""What has been released keeps working. Add to these lists and fixtures; never edit them."""

import inspect
import json
import shutil

import pytest
import torch
import yaml
from peft import PeftModel, get_peft_model
from safetensors.torch import load_file
from support import ROOT, assert_close, flags_of, read_jsonl, tiny_lm
from transformers import AutoModelForCausalLM

import prisme_hf
from prisme_hf.config.loading import load_config
from prisme_hf.config.study import StudyConfig
from prisme_hf.data.corpus import open_part
from prisme_hf.inference.loading import load_system
from prisme_hf.migrate import migrate
from prisme_hf.model.versions import CACHE
from prisme_hf.protocol.seal import Protocol

FORMAT_1 = ROOT / "tests/fixtures/format-1"
FORMAT_2 = ROOT / "tests/fixtures/format-2"
FORMAT_3 = ROOT / "tests/fixtures/format-3"
FORMAT_4 = ROOT / "tests/fixtures/format-4"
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


def test_an_unfinished_format_1_run_opens_and_says_how_to_go_on(prisme, tmp_path):
    run = shutil.copytree(FORMAT_1 / "stopped", tmp_path / "run")
    protocol = shutil.copytree(FORMAT_1 / "protocol", tmp_path / "protocol")
    checkpoint = run / "work/prisme.seed-1/B/checkpoint.safetensors"
    before = checkpoint.read_bytes()
    prisme("run", run, refused="commit aa48244")
    assert checkpoint.read_bytes() == before

    prisme("run", run, "--test", "--system", "frozen", "--protocol", protocol)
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


def test_a_format_1_fit_refuses_other_data_and_other_settings(tmp_path):
    out = shutil.copytree(FORMAT_1 / "fit", tmp_path / "fit")
    request = out / "fit.json"
    request.write_text(request.read_text().replace("/srv/format-1", str(FORMAT_1)))
    arguments = (FORMAT_1 / "run/backbone", FORMAT_1 / "rows.jsonl", out)
    for change, message in (({"max_examples": 19}, "other data"), ({"steps": 9}, "steps is 8")):
        with pytest.raises(prisme_hf.PrismeError, match=message):
            prisme_hf.fit(*arguments, batch_size=8, learning_rate=0.02, **change)


def test_migration_names_every_setting_that_format_1_did_not_store():
    """So a new setting, or a new default, cannot change what a stored config trains."""

    def keys(settings, prefix=""):
        for key, value in settings.items():
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    stored = yaml.safe_load((FORMAT_1 / "run/config.yaml").read_text())
    assert set(keys(migrate(stored))) == set(
        keys(StudyConfig(editor={"prisme_format": 1}).model_dump())
    )
    assert set(keys(stored)) < set(keys(migrate(stored)))


def test_presets_have_the_hashes_that_format_1_froze():
    frozen = json.loads((FORMAT_1 / "preset-hashes.json").read_text())
    for name, digest in frozen.items():
        preset = FORMAT_1 / "presets" / f"{name}.yaml"
        assert digest in load_config(preset, ["editor.prisme_format=1"]).digests()
        assert digest not in load_config(preset).digests()  # today it trains another editor


def relocated(fixture, tmp_path):
    folder = shutil.copytree(fixture, tmp_path / fixture.name)
    for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        path.write_text(path.read_text().replace(f"/srv/{fixture.name}", str(folder)))
    return folder


@pytest.fixture
def format_2(tmp_path):
    return relocated(FORMAT_2, tmp_path)


@pytest.fixture
def format_3(tmp_path):
    return relocated(FORMAT_3, tmp_path)


def assert_gives_with_and_without_a_cache(model, ids, logits_by_router):
    ids = torch.tensor([ids])
    for router, logits in logits_by_router.items():
        dial = {"router": router, "budget": 8, "logits_to_keep": 1}
        assert_close(model(ids, **dial).logits[0, -1, : len(logits)], torch.tensor(logits))
        cache = model(ids[:, :-1], use_cache=True, **dial)[CACHE]
        step = model(ids[:, -1:], **{CACHE: cache}, **dial)
        assert_close(step.logits[0, -1, : len(logits)], torch.tensor(logits))


STORED_EDITORS = ["run/seed-1/prisme", "run/seed-1/dense", "run/seed-1/recurrent", "fit"]


@pytest.mark.parametrize("name", STORED_EDITORS)
def test_format_2_weights_give_the_logits_that_they_gave(format_2, name):
    expected = json.loads((FORMAT_2 / "expected.json").read_text())
    model = load_system(format_2 / name).model
    assert_gives_with_and_without_a_cache(model, expected["ids"], expected[name])


@pytest.mark.parametrize("name", STORED_EDITORS)
def test_format_3_weights_give_the_logits_that_they_gave(format_3, name):
    expected = json.loads((FORMAT_3 / "expected.json").read_text())
    model = load_system(format_3 / name).model
    for text, ids in expected["texts"].items():
        assert_gives_with_and_without_a_cache(model, ids, expected[name][text])


def test_format_4_weights_give_the_logits_that_they_gave():
    expected = json.loads((FORMAT_4 / "expected.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(FORMAT_4 / "model")
    for router, logits in expected["logits"].items():
        found = model(torch.tensor([expected["ids"]]), budget=4, router=router).logits[0, -1]
        torch.testing.assert_close(found, torch.tensor(logits), atol=1e-3, rtol=0)


def test_the_present_format_has_a_fixture():
    assert (
        ROOT / f"tests/fixtures/format-{prisme_hf.PrismeAdapterConfig().prisme_format}"
    ).is_dir()


@pytest.mark.parametrize("fixture", [FORMAT_2, FORMAT_3], ids=lambda path: path.name)
def test_a_later_formats_run_opens_whole(prisme, fixture, tmp_path):
    run = relocated(fixture, tmp_path) / "run"
    before = json.loads((run / "results.json").read_text())["rows"]
    (run / "predictions/dev_iid/prisme.seed-1.jsonl").unlink()
    prisme("run", run)
    for old, new in zip(
        before, json.loads((run / "results.json").read_text())["rows"], strict=True
    ):
        assert_keeps(old, new)


def fit_format_3(folder, name):
    """The call that wrote the fixture. Returns the adapter's weights."""
    sizes = {"width": 8, "heads": 2, "head_size": 4, "controller_size": 8, "code_size": 8}
    settings = sizes | {"mark_size": 8, "steps": 12, "batch_size": 8, "learning_rate": 0.02}
    prisme_hf.fit(folder / "run/backbone", folder / "rows.jsonl", folder / name, **settings)
    return load_file(folder / name / "adapter_model.safetensors")


def test_a_format_3_fit_is_taken_up_and_trained_further(format_3, tmp_path):
    stored = load_file(FORMAT_3 / "fit/adapter_model.safetensors")
    torch.testing.assert_close(fit_format_3(format_3, "fit"), stored, atol=0, rtol=0)
    rows, further = format_3 / "rows.jsonl", tmp_path / "further"
    prisme_hf.fit(None, rows, further, steps=2, init_from=format_3 / "fit")
    weights = load_file(further / "adapter_model.safetensors")
    kept = {name for name in stored if ".probe." not in name}  # the probe becomes a `TrieProbe`
    assert kept == {name for name in weights if ".probe." not in name}
    assert any(not torch.equal(weights[name], stored[name]) for name in kept)


def test_a_stopped_format_3_fit_ends_with_the_marks_that_it_would_have_had(format_3):
    stored = load_file(FORMAT_3 / "fit/adapter_model.safetensors")
    weights = fit_format_3(format_3, "stopped")
    names = ("fit", "stopped")
    records = [json.loads((format_3 / name / "training.json").read_text()) for name in names]
    for part, stage in (("marks", "marks"), ("glance", "B")):
        assert len({record["stages"][stage]["stream_hash"] for record in records}) == 1
        # Muon magnifies another CPU's rounding in single entries, so the whole part is compared.
        own, expected = (
            torch.cat([each[name].flatten() for name in stored if f".{part}." in name])
            for each in (weights, stored)
        )
        assert (own - expected).norm() < 0.05 * expected.norm()


def test_a_format_2_fit_is_taken_up_trained_further_and_calibrated(prisme, format_2, tmp_path):
    def weights(folder):
        return load_file(folder / "adapter_model.safetensors")

    rows, old = format_2 / "rows.jsonl", format_2 / "fit"
    sizes = {"width": 8, "heads": 2, "head_size": 4, "controller_size": 8, "code_size": 8}
    training = {"steps": 12, "batch_size": 8, "learning_rate": 0.05}
    prisme_hf.fit(format_2 / "run/backbone", rows, old, **training, **sizes)
    torch.testing.assert_close(weights(old), weights(FORMAT_2 / "fit"), atol=0, rtol=0)

    further = prisme_hf.fit(None, rows, tmp_path / "further", steps=2, init_from=old).folder
    assert weights(further).keys() == weights(old).keys()
    assert any(not torch.equal(new, weights(old)[name]) for name, new in weights(further).items())
    assert prisme_hf.trace(old, "Code: k b; print j. Answer:", max_new_tokens=1).tokens[0].actions

    prisme("calibrate", old, "--data", rows, "--steps", 2)
    assert not load_system(old).model.config.value_actions


@pytest.mark.parametrize("setting", [{"key_window": 4}, {"value_actions": 2}, {"prisme_format": 2}])
def test_what_only_an_earlier_editor_has_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}.*CHANGELOG"):
        prisme_hf.PrismeForCausalLM.from_backbone(tiny_lm(), **setting)
    with pytest.raises(ValueError, match=f"{next(iter(setting))}.*CHANGELOG"):
        get_peft_model(tiny_lm(), prisme_hf.PrismeAdapterConfig(**setting))


@pytest.mark.parametrize("name", ["replication", "replication-2"])
def test_a_replications_preset_has_the_hash_that_its_protocol_froze(name):
    frozen = Protocol(ROOT / f"protocol-{name}").accepted()[f"config:{name}"]
    assert frozen in load_config(name).digests()
