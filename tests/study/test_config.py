import re

import pytest

from prisme_hf.study.config import EDITORS, load_config, presets
from prisme_hf.study.systems import decoder_config, decoder_parameters, editor_parameters


def test_the_pilot_has_the_protocols_parameter_counts():
    config = load_config("pilot-103m")
    backbone, matched = (decoder_config(config, system) for system in ("frozen", "matched"))
    assert decoder_parameters(backbone) == 100_682_496
    assert matched.intermediate_size == 2144
    assert decoder_parameters(matched) - decoder_parameters(backbone) == 2_654_208
    for kind in EDITORS.values():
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
    assert all(word in printed for word in ("parameters", "tokens", "GB", "min", "B-D"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quik"], "'quik'; choose from: cpu, pilot-103m, quick"),
        (["smoke", "sedes=[1]"], "key 'sedes'; choose from: format, name, seeds"),
        (["smoke", "backbone.depth=2"], "key 'backbone.depth'; choose from: pretrained"),
        (["cpu", "corpus.sauce=x"], "key 'corpus.sauce'; choose from: source"),
        (["smoke", "editor.widht=2"], "'widht'; choose from: width"),
        (["smoke", "editor.router=best"], "router 'best'; choose from: random"),
        (["smoke", "evaluation.adaptive=[best]"], "router 'best'; choose from: random"),
        (["smoke", "evaluation.budgets=[9]"], "budget 9; choose from: 0, 1"),
        (["smoke", "editor.training_budgets=4"], "training_budgets must be a list"),
        (["smoke", "systems=[frozen,prisme,dora]"], "system 'dora'; choose from: frozen"),
        (["smoke", "adapter_training.steps=many"], "adapter_training.steps"),
        (["smoke", "seeds=[1,1]"], "listed twice"),
        (["smoke", "seeds=[1"], "invalid YAML"),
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
