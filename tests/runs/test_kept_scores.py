import json
import shutil

import pytest
from support import ROOT, SMALL_RUN, read_jsonl

from prisme_hf import PrismeError
from prisme_hf.config.loading import load_config
from prisme_hf.protocol.seal import Protocol
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return __import__("keep_scores")


def test_a_study_goes_on_from_its_scores_alone(prisme, script, base, tmp_path):
    run, kept, protocol = (tmp_path / name for name in ("run", "kept", "protocol"))
    settings = [*SMALL_RUN, "seeds=[1,2]", "evaluation.latency_items=2"]
    settings += [f"backbone.pretrained={base}", "data.writes_text=true", "--out", run]
    locked = ["--protocol", protocol]
    prisme("run", *settings, "--stage", "data")
    prisme("protocol", "freeze", run, *locked)
    prisme("run", run, "--seed", 1, "--stage", "A", "--stage", "D")
    prisme("run", run, "--stage", "bench")
    prisme("protocol", "unseal", *locked)
    prisme("run", run, "--seed", 1, "--test", *locked)
    first = read_json(run / "results.json")["rows"]
    prisme("run", run, "--seed", 2, "--stage", "D")  # trained, but lost before it is scored
    script.keep(Run.open(run), kept)
    assert [path.name for path in kept.rglob("*.safetensors")] == ["written.safetensors"]
    assert not (kept / "seed-2").exists()
    with pytest.raises(PrismeError, match="no other stage"):
        script.restore(Run.open(run), kept)

    shutil.rmtree(run)
    prisme("run", *settings, "--stage", "data")
    script.restore(Run.open(run), kept)
    prisme("run", run, "--test", *locked)
    results = read_json(run / "results.json")
    assert results["seeds"] == [1, 2] and not results["exploratory"]
    assert list(results["verdicts"][0]["numbers"]["latency_by_seed"]) == ["1", "2"]
    assert "(by seed: " in results["verdicts"][0]["figures"]
    again = [row for row in results["rows"] if row["seed"] != 2]
    assert [row["exact_match"] for row in again] == [row["exact_match"] for row in first]
    assert [row["loss"] for row in again] == pytest.approx([r["loss"] for r in first], abs=1e-4)

    # A record is neither scored as if it were the model, nor taken for a changed model.
    prisme("run", run, "--stage", "eval", refused="holds a record and no model")
    prisme("run", run, "--stage", "eval", "--system", "frozen", refused="holds a record")
    prisme("protocol", "deviate", run, "--reason", "None needed.", *locked)
    assert not Protocol(protocol).read()["deviations"][0]["hashes"]


def test_a_table_gives_back_every_line_and_keeps_other_systems(script, study, tmp_path):
    files = sorted(study.glob("predictions/dev_iid/*.seed-1.jsonl"))
    for some in (files[:2], files[1:]):
        script.pack({path.name: path.read_bytes() for path in some}, tmp_path / "table")
    tables = script.unpack(tmp_path / "table")
    assert list(tables) == [path.name for path in files]
    for path in files:
        kept = json.loads(json.dumps(tables[path.name].to_pylist(), default=float))
        assert kept == [pytest.approx(line, abs=5.1e-5) for line in read_jsonl(path)]


def test_scores_are_not_restored_into_another_study(script, study, tmp_path):
    script.keep(Run.open(study), tmp_path / "kept")
    with pytest.raises(PrismeError, match="another config"):
        script.restore(Run.of(tmp_path / "run", load_config("smoke")), tmp_path / "kept")
