"""Freezing and unsealing happen in temporary folders only, and on the smoke preset's own seeds."""

import json
import shutil

import pytest
from support import ROOT, SMALL_SUITE, read_jsonl

from prisme_hf import SuiteBuilder, load_suite
from prisme_hf.data.corpus import open_part
from prisme_hf.protocol.seal import Protocol, SealedError
from prisme_hf.scoring.loading import load_system
from prisme_hf.tasks.sources import read_examples
from prisme_hf.tasks.suite.folder import read_split
from prisme_hf.tasks.suite.splits import SPLIT_NAMES, is_test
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
    assert entry["hashes"].keys() == {"test_iid", "config:smoke"} and entry["scored"]["weights"]
