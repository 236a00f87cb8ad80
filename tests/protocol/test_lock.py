"""Freezing and unsealing happen in temporary folders only, and on the smoke preset's own seeds."""

import json
import shutil

import pytest
from support import ROOT, SMALL_SUITE, read_jsonl

from prisme_hf import SuiteBuilder, load_suite
from prisme_hf.data.corpus import open_part
from prisme_hf.inference.loading import load_system
from prisme_hf.protocol.seal import Protocol, SealedError
from prisme_hf.suite.folder import read_split
from prisme_hf.suite.splits import SPLIT_NAMES, is_test
from prisme_hf.tasks.sources import read_examples
from prisme_hf.training.states import weights_digest


def test_the_repositorys_own_protocol_is_a_sealed_draft():
    assert Protocol(ROOT / "protocol").state == "draft"
    assert not (ROOT / "protocol/test_access.jsonl").exists()


@pytest.mark.parametrize("state", ["draft", "frozen"])
def test_every_way_in_is_sealed(prisme, study, tmp_path, monkeypatch, state):
    monkeypatch.setenv("PRISME_PROTOCOL", str(tmp_path))
    if state == "frozen":
        prisme("protocol", "freeze", study)
    for read in (
        lambda: load_suite("test_iid"),
        lambda: SuiteBuilder("test_depth"),
        lambda: read_examples("suite:test_iid"),
        lambda: read_split(study / "data/suite", "test_compose"),
        lambda: open_part(study / "data/corpus", "test"),
    ):
        with pytest.raises(SealedError, match="prisme protocol unseal"):
            read()
    prisme("eval", study / "backbone", "--split", "test_iid", refused="is sealed")
    prisme("run", study, "--test", refused="is sealed")
    assert "sealed" in prisme("protocol", "status").out and not list(study.rglob("test_*"))


def test_the_life_of_a_protocol(prisme, study, tmp_path):
    run, folder = shutil.copytree(study, tmp_path / "run"), tmp_path / "protocol"
    here = ["--protocol", folder]
    prisme("protocol", "unseal", *here, refused="needs a frozen protocol")
    prisme("protocol", "freeze", run, *here)
    prisme("protocol", "freeze", run, *here, refused="was frozen at")
    assert {"preregistration", "config:smoke", "test_iid", "test.bin"} < Protocol(folder).read()[
        "hashes"
    ].keys()
    assert "unsealed at" in prisme("protocol", "unseal", *here).out
    prisme("protocol", "unseal", *here, refused="already unsealed")
    assert len(load_suite("test_iid", protocol=folder, **SMALL_SUITE.model_dump())) == 20

    with (folder / "preregistration.md").open("a") as text:
        text.write("An afterthought.\n")
    score = ["run", run, "--test", "--system", "prisme", "--seed", 1, *here]
    prisme(*score, refused="not as frozen: preregistration")
    prisme("protocol", "deviate", "--reason", "A <b>typo</b>.", *here)
    assert "A <b>typo</b>." in (folder / "deviations.md").read_text()
    prisme(*score)

    reads = [entry for entry in read_jsonl(folder / "test_access.jsonl") if entry["scored"]]
    assert sorted(entry["read"] for entry in reads) == sorted(
        ["test.bin", *filter(is_test, SPLIT_NAMES)]
    )
    weights = weights_digest(load_system(run / "seed-1/prisme").model)
    assert all(
        entry["scored"]["weights"] == weights and entry["scored"]["thresholds"] for entry in reads
    )
    results = json.loads((run / "results.json").read_text())
    assert not results["exploratory"] and {v["status"] for v in results["verdicts"]} == {"withheld"}
    assert "A &lt;b&gt;typo&lt;/b&gt;." in (run / "report.html").read_text()


def test_an_override_or_other_test_data_is_a_change(prisme, study, tmp_path):
    prisme("protocol", "freeze", study, "adapter_training.steps=99", "--protocol", tmp_path)
    prisme("protocol", "unseal", "--protocol", tmp_path)
    score = ["eval", study / "backbone", "--split", "test_iid", "--protocol", tmp_path]
    prisme(*score, refused="not as frozen: config:smoke")
    with pytest.raises(SealedError, match="not as frozen: test_iid"):
        load_suite("test_iid", protocol=tmp_path, **SMALL_SUITE.model_dump() | {"test_seed": 110})
    assert (
        "config:smoke"
        in prisme(
            "protocol", "deviate", study, "--reason", "Fewer steps.", "--protocol", tmp_path
        ).out
    )
    prisme(*score)
    (entry,) = read_jsonl(tmp_path / "test_access.jsonl")
    covered = {"test_iid", "config:smoke", "comparator rule", "system:smoke/frozen"}
    assert entry["hashes"].keys() == covered and entry["scored"]["weights"]


@pytest.fixture
def opened(prisme, study, tmp_path):
    """A copy of the run, and the flags of a protocol that was frozen on it and unsealed."""
    run = shutil.copytree(study, tmp_path / "run")
    here = ["--protocol", tmp_path / "protocol"]
    prisme("protocol", "freeze", run, *here)
    prisme("protocol", "unseal", *here)
    return run, here


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("seed-1/prisme/config.json", {"value_lambda": 0.7}),
        ("seed-1/prisme/prompting.json", {"max_new_tokens": 1}),
        ("data/corpus/tokenizer/tokenizer_config.json", {"add_prefix_space": True}),
        ("seed-1/prisme/model.safetensors", None),
    ],
)
def test_what_is_changed_after_unsealing_needs_a_deviation(prisme, opened, file, change):
    run, here = opened
    if change:
        edit(run / file, **change)
    else:
        shutil.copyfile(run / file.replace("seed-1", "seed-2"), run / file)
    look = ["eval", run / "seed-1/prisme", "--split", "test_iid", "--budget", 1, *here]
    score = ["run", run, "--test", "--stage", "eval", "--system", "prisme", "--seed", 1, *here]
    for command in (look, [*look, "--name", "another"], score):
        prisme(*command, refused="not as frozen: system:smoke/prisme.seed-1")
    prisme("protocol", "deviate", run, "--reason", "Changed.", *here)
    prisme(*look)


def test_a_system_that_the_unsealing_missed_is_fixed_by_its_first_read(prisme, study, tmp_path):
    run = shutil.copytree(study, tmp_path / "run")
    here = ["--protocol", tmp_path / "protocol"]
    prisme("protocol", "freeze", run / "config.yaml", *here)
    prisme("protocol", "unseal", *here)
    look = ["eval", run / "seed-1/prisme", "--split", "test_iid", "--budget", 1, *here]
    prisme(*look)
    (entry,) = read_jsonl(tmp_path / "protocol/test_access.jsonl")
    assert list(entry["fixed_by_this_read"]) == ["system:smoke/prisme.seed-1"]
    edit(run / "seed-1/prisme/config.json", value_lambda=0.7)
    prisme(*look, refused="not as frozen: system:smoke/prisme.seed-1")


def test_a_changed_rule_for_comparators_is_a_change(prisme, opened, monkeypatch):
    run, here = opened
    monkeypatch.setattr("prisme_hf.runs.lock.COMPARATOR_RULE", "The weakest setting counts.")
    prisme("run", run, "--test", *here, refused="not as frozen: comparator rule")


def test_no_report_can_lose_a_deviation(prisme, opened, tmp_path):
    run, here = opened
    prisme("protocol", "deviate", "--reason", "Dropped an outlier.", *here)
    prisme("run", run, "--test", "--stage", "eval", "--system", "frozen", *here)
    prisme("report", run)
    assert "Dropped an outlier" in (run / "report.html").read_text()
    other = ["--protocol", tmp_path / "other"]
    prisme("protocol", "freeze", run, "adapter_training.steps=99", *other)
    prisme("report", run, *other, refused="name that one's folder")
    moved = (tmp_path / "protocol").rename(tmp_path / "moved")
    prisme("report", run, refused="--protocol")
    prisme("report", run, "--protocol", moved)
