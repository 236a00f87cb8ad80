"""What may change when a fit is called again, and what is refused."""

import shutil
from types import SimpleNamespace

import pytest
from support import EDITOR, copy_task, results, save_base, tiny_lm, write_jsonl

import prisme_hf
from prisme_hf.fitting.defaults import steps_for
from prisme_hf.inference.loading import load_system
from prisme_hf.storage import read_json

QUICK = {"steps": 2, "batch_size": 4, **EDITOR}


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    data = write_jsonl(folder / "rows.jsonl", copy_task(20))
    prisme_hf.fit(save_base(folder / "base"), data, folder / "out", compare="lora", **QUICK)
    return folder


@pytest.fixture
def project(begun, tmp_path):
    """A backbone, its data and its fit, which have moved together."""
    shutil.copytree(begun, tmp_path, dirs_exist_ok=True)
    return tmp_path


def fit_again(project, **changes):
    return prisme_hf.fit(
        project / "base", project / "rows.jsonl", project / "out", **QUICK | changes
    )


def test_a_project_that_has_moved_still_loads_and_resumes(begun, project):
    before = results(begun / "out")["rows"]
    away = begun.rename(begun.with_name("away"))
    try:
        out = project / "out"
        assert load_system(out).thinks and load_system(out / "seed-1/prisme").thinks
        assert fit_again(project, compare="lora").rows == before
    finally:
        away.rename(begun)


def test_a_second_call_redoes_only_what_it_changes(project, prisme):
    out = project / "out"

    def redone(work):
        def times():
            paths = [*out.glob("seed-*/*/*.safetensors"), *out.glob("predictions/*/*seed*")]
            return {str(path.relative_to(out)): path.stat().st_mtime_ns for path in paths}

        before = times()
        work()
        return {path for path, time in times().items() if before.get(path) != time}

    first_lora = (out / "lora/adapter_model.safetensors").read_bytes()
    assert redone(lambda: fit_again(project, compare="lora", lora_learning_rate=0.1)) == {
        "seed-1/lora/adapter_model.safetensors",
        "predictions/held_out/lora.seed-1.jsonl",
        "predictions/corpus_val/lora.seed-1.json",
        "predictions/unrelated_requests/lora.seed-1.json",
    }
    assert (out / "earlier/1/seed-1/lora/adapter_model.safetensors").read_bytes() == first_lora
    assert (out / "lora/adapter_model.safetensors").read_bytes() != first_lora
    added = redone(lambda: prisme("run", out, "seeds=[1,2]", "systems=[frozen,prisme]"))
    assert added and all("seed-2" in path for path in added)
    assert (out / "seed-1/lora").exists()
    assert "lora" not in {row["system"] for row in fit_again(project, seeds=2).rows}
    rescored = redone(lambda: fit_again(project, seeds=2, max_new_tokens=1))
    assert {path.split("/")[0] for path in rescored} == {"predictions"}
    assert (out / "earlier/2/predictions/held_out/lora.seed-1.jsonl").exists()
    assert {load_system(f).prompting.max_new_tokens for f in (out, out / "adapter")} == {1}


def test_a_call_changes_only_what_it_names(project, prisme):
    rows = [{"Frage": f"é {row['prompt']}", "Antwort": row["answer"]} for row in copy_task(20)]
    lines = ["Frage|Antwort", *("|".join(row.values()) for row in rows)]
    (data := project / "rows.csv").write_text("\n".join(lines), "cp1252")
    out = project / "other"
    prisme(
        "fit", "--model", project / "base", "--data", data, "--out", out, "--steps", 2, "--seed", 3,
        "--width", 16, "--batch-size", 4, "--encoding", "cp1252", "--answer-column", "Antwort",
        "--prompt-template", r"Q\n{Frage}", "--max-new-tokens", 9, "--answer-pattern", "first-word",
        "--compare", "lora", "--lora-learning-rate", 5e-4, "--states-dir", project / "states",
        "--group-by", "Antwort", "--max-examples", 19, "--states-cap-gb", 3, "--training-budget", 2,
    )  # fmt: skip
    assert load_system(out).prompting.prompt_template == "Q\n{Frage}"
    (out / "README.md").write_text("My own words")

    def contents():
        return {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}

    before = contents()
    prisme("fit", "--data", data, "--out", out)
    assert contents() == before


def test_the_folder_to_share_holds_no_row_and_anyone_can_read_it(begun):
    shared = list((begun / "out/adapter").iterdir())
    assert load_system(begun / "out/adapter").thinks
    assert {path.stat().st_mode for path in shared} == {(begun / "rows.jsonl").stat().st_mode}
    prompts = [row["prompt"].encode() for row in copy_task(20)]
    assert not any(prompt in path.read_bytes() for path in shared for prompt in prompts)
    assert not list(begun.glob("out/work/**/*.safetensors"))


def test_a_backbone_on_another_drive(project, monkeypatch):
    def refuse(*_):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    monkeypatch.setattr(
        "prisme_hf.runs.train.os", SimpleNamespace(path=SimpleNamespace(relpath=refuse))
    )
    result = prisme_hf.fit(project / "base", copy_task(20), project / "other", **QUICK)
    assert load_system(result.adapter).thinks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 3}, "adapter_training.steps is 2 there"),
        ({"seed": 2}, "backbone.seed is 1 there"),
        ({"width": 24}, "editor.width is 16 there"),
        ({"dtype": "bfloat16"}, "backbone.dtype is None there"),
        ({"max_examples": 19}, "on other data"),
    ],
)
def test_what_would_train_another_adapter_is_refused(project, change, message):
    before = (project / "out/config.yaml").read_text()
    with pytest.raises(prisme_hf.PrismeError, match=message):
        fit_again(project, **change)
    assert (project / "out/config.yaml").read_text() == before


def test_weights_that_have_changed_are_refused(project):
    further = {"data": copy_task(20), "out": project / "further", "init_from": project / "out"}
    prisme_hf.fit(project / "base", steps=1, **further)
    shutil.copyfile(project / "out/lora/adapter_model.safetensors", project / "out/x.safetensors")
    with pytest.raises(prisme_hf.PrismeError, match=r"weights of the init_from .* have changed"):
        prisme_hf.fit(project / "base", steps=1, seeds=2, **further)

    fit_again(project)
    tiny_lm(
        seed=1, vocab_size=load_system(project / "base").model.config.vocab_size
    ).save_pretrained(project / "base")
    with pytest.raises(prisme_hf.PrismeError, match=r"weights of the backbone .* have changed"):
        fit_again(project)
    with pytest.raises(prisme_hf.PrismeError, match="is an adapter"):
        prisme_hf.fit(project / "out", copy_task(20), project / "other", **QUICK)


def test_default_steps_grow_with_the_data_and_stay_once_begun(project):
    rows = (200, 2000, 20_000, 64_000, 200_000)
    assert [steps_for(count, 32) for count in rows] == [350, 600, 1875, 3000, 6250]
    fit_again(project, steps=None)
    assert read_json(project / "out/training.json")["stages"]["B"]["steps"] == 2
