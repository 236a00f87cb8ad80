"""Each ablation changes what it names, on a tiny model."""

from importlib import import_module

import pytest
from support import EDITOR, ROOT, chain_stories, save_base, write_jsonl

from prisme_hf import fit
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json
from prisme_hf.training import stage_b


@pytest.fixture
def ablations(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    return import_module("ablations")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablations")
    write_jsonl(stories := folder / "stories.jsonl", chain_stories(60, seed=0))
    fit(save_base(folder / "base"), stories, folder / "stories", steps=2, batch_size=24, **EDITOR)
    return Run.open(folder / "stories")


def marks_of(ablations, run, variant):
    (job,) = (job for job in run.jobs if job.system == "prisme")
    return ablations.model_of(run, job, variant).editor.marks


def reads_states(marks):
    return bool(marks.read_inputs.weight.chunk(2, dim=1)[1].any())


def test_marks_without_links_send_nothing_to_other_mentions(ablations, run):
    assert marks_of(ablations, run, ablations.WHOLE).send.weight.any()
    assert not marks_of(ablations, run, "no links between mentions").send.weight.any()


def test_marks_can_be_given_the_states_that_a_fit_would_spare(ablations, run, monkeypatch):
    monkeypatch.setattr(stage_b, "_MANY_TOKENS", 100)
    monkeypatch.setattr(stage_b, "_SAMPLE_TOKENS", 100)
    assert not reads_states(marks_of(ablations, run, "no asides"))
    assert reads_states(marks_of(ablations, run, "states for the marks too"))


def test_a_refit_without_drills_writes_none(ablations, run, monkeypatch):
    assert run.config.adapter_training.drill_steps
    monkeypatch.setattr("prisme_hf.methods.prisme.write_drills", lambda *_: pytest.fail("drilled"))
    marks_of(ablations, run, "no drills")


def test_the_table_has_a_cell_for_each_variant_that_was_run(ablations, run, monkeypatch, tmp_path):
    variants = [*ablations.TAKEN_OUT, ablations.NO_STATES]
    arguments = ["ablations", str(run.folder), "--results", str(tmp_path), "--only", *variants]
    monkeypatch.setattr("sys.argv", arguments)
    ablations.main()
    scores = read_json(tmp_path / "stories.json")["scores"]
    assert list(scores) == variants
    rows = run.task.split(run.task.split_names()[0])
    assert {len(seeds["1"]) for seeds in scores.values()} == {len(rows)}
    assert ablations.table(tmp_path).count("not run") == len(ablations.VARIANTS) - len(variants)
