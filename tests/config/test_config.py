import re

import pytest
import yaml
from pydantic import BaseModel

from prisme_hf import PrismeError
from prisme_hf.config.loading import load_config, presets
from prisme_hf.methods.registry import SYSTEMS
from prisme_hf.methods.sizing import decoder_parameters, editor_parameters
from prisme_hf.model.settings import EDITOR_KINDS, EditorSettings


def test_the_pilot_has_the_protocols_parameter_counts():
    config = load_config("pilot-103m")
    backbone, matched = (SYSTEMS[system].shape(config) for system in ("frozen", "matched"))
    assert decoder_parameters(backbone) == 100_682_496
    assert matched.intermediate_size == 2144
    assert decoder_parameters(matched) - decoder_parameters(backbone) == 2_654_208
    for kind in EDITOR_KINDS:
        assert editor_parameters(config, 768, kind) == pytest.approx(2_654_208, rel=0.02)


def test_every_setting_of_the_pilot_says_whose_it_is():
    for line in presets()["pilot-103m"].read_text().splitlines():
        assert (
            line.startswith(("#", "name"))
            or line.endswith(":")
            or re.search("# (protocol|ours)", line)
        )


@pytest.mark.parametrize("preset", presets())
def test_a_dry_run_prints_the_plan_offline_and_writes_nothing(prisme, tmp_path, preset):
    printed = prisme("run", preset, "--dry-run", "--out", tmp_path / "run").out
    assert all(word in printed for word in ("parameters", "tokens", "GB", "B-D"))
    assert re.search(r"\d (s|min|h) ", printed)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quik"], f"'quik'; choose from: {', '.join(presets())}"),
        (["smoke", "sedes=[1]"], "key 'sedes'; choose from: format, name, seeds"),
        (["smoke", "backbone.depth=2"], "key 'backbone.depth'; choose from: pretrained"),
        (["cpu", "corpus.sauce=x"], "key 'corpus.sauce'; choose from: source"),
        (["smoke", "editor.widht=2"], "'widht'; choose from: editor, width"),
        (["smoke", "editor.router=best"], "router 'best'; choose from: random"),
        (["smoke", "evaluation.adaptive=[best]"], "router 'best'; choose from: random"),
        (["smoke", "evaluation.budgets=[9]"], "budget 9; choose from: 0, 1"),
        (["smoke", "editor.training_budgets=4"], "training_budgets must be a list"),
        (["smoke", "systems=[frozen,prisme,dora]"], "system 'dora'; choose from: continued, dense"),
        (["smoke", "adapter_training.steps=many"], "adapter_training.steps"),
        (["smoke", "seeds=[1,1]"], "listed twice"),
        (["smoke", "seeds=[1"], "invalid YAML"),
        (["smoke", "editor.route_seed=abc"], "route_seed must be a whole number"),
        (["smoke", "editor.editor=dense"], "dense and recurrent go in systems"),
        (["smoke", "backbone.layers=100000"], "backbone.layers"),
        (["smoke", "systems=[frozen,prisme,lora-time]"], "lora-time depends on lora"),
        (["smollm2", "systems=[frozen,prisme,matched]"], "has no matched decoder"),
        (["smoke", "format=7"], "has format 7"),
        (["smoke", "steps"], "KEY=VALUE"),
        (["smoke", "trackers=[paper]"], "tracker 'paper'"),
        (["smoke", "--stage", "E"], "stage 'E'; choose from: data, A"),
        (["smoke", "--seed", "7"], "seed 7; choose from: 1"),
        (["smoke", "--sead", "7"], "No such option"),
    ],
)
def test_a_wrong_setting_gets_one_line_and_touches_nothing(prisme, tmp_path, arguments, message):
    assert (
        len(prisme("run", *arguments, "--out", tmp_path / "run", refused=message).err.splitlines())
        == 1
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_stored_config_reads_back_however_it_is_saved(tmp_path, encoding):
    config = load_config("cpu", ["adapter_training.learning_rate=3e-4"])
    (tmp_path / "my.yaml").write_text(config.to_yaml(), encoding, newline="\r\n")
    assert load_config(tmp_path / "my.yaml") == config != load_config("cpu")


@pytest.mark.parametrize("preset", presets())
def test_a_stored_config_lists_every_key(preset):
    def require_all(section, stored):
        assert list(stored) == list(type(section).model_fields)
        for name, value in section:
            if isinstance(value, BaseModel):
                require_all(value, stored[name])

    config = load_config(preset)
    stored = yaml.safe_load(config.to_yaml())
    require_all(config, stored)
    settings = EditorSettings(prisme_format=stored["editor"]["prisme_format"])
    assert stored["editor"].keys() == settings.editor_settings().keys()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nname: b\n", "line 2: invalid YAML .found duplicate key"),
        ("5", "must hold settings"),
        ("seeds: " + "[" * 3000, "invalid YAML"),
        ("format: 2\n", "has format 2.*upgrade"),
    ],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "my.yaml").write_text(text)
    with pytest.raises(PrismeError, match=message):
        load_config(tmp_path / "my.yaml")


def test_overrides_are_yaml_and_replace_what_they_name():
    config = load_config("cpu", ["editor.value_lambda=1e-2", "evaluation={regimes: [iid]}"])
    assert config.editor["value_lambda"] == 0.01
    assert (config.evaluation.regimes, config.evaluation.items) == (("iid",), 2000)
