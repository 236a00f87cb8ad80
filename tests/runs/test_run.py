import json
import shlex

import numpy as np
import pytest
from support import ROOT, SMALL_RUN, documents, finish, read_jsonl, results, start, write_jsonl

from prisme_hf.storage import exclusive


def test_the_results_cover_every_system_and_rest_on_the_predictions(study):
    rows = results(study)["rows"]
    assert {row["system"] for row in rows} == {
        "frozen",
        "matched",
        "prisme",
        "dense",
        "recurrent",
        "lora",
        "continued",
    }
    assert {"oracle1", "oracle2", "oracle1-noise", "value-stop"} < {row["router"] for row in rows}
    for row in (row for row in rows if row["system"] == "dense"):
        stored = read_jsonl(study / f"predictions/{row['split']}/dense.seed-{row['seed']}.jsonl")
        own = [p for p in stored if (p["router"], p["budget"]) == (row["router"], row["budget"])]
        assert row["items"] == len(own)
        assert row["exact_match"] == pytest.approx(
            sum(p["text"].strip() == p["answer"] for p in own) / len(own)
        )
        tokens = sum(p["tokens"] for p in own)
        assert row["mean_actions"] == pytest.approx(sum(p["actions"] for p in own) / max(1, tokens))
        if row["router"] in ("uniform", "random"):
            # A token whose gate is shut takes no action.
            assert 0.5 * row["budget"] <= row["mean_actions_with_eos"] <= row["budget"]


def test_other_peoples_methods_join_the_report(prisme, copied, tmp_path):
    plugin, guesses = ROOT / "examples/patient_router.py", tmp_path / "guesses.jsonl"
    mine = [
        "--plugin",
        plugin,
        "--router",
        "patient",
        "--budget",
        4,
        "--run",
        copied,
        "--name",
        "patient",
    ]
    prisme("eval", copied / "seed-1/prisme", *mine)
    prisme("eval", copied / "seed-1/prisme", *mine[2:], refused="already holds patient.seed-1")
    prisme("eval", copied / "matched", "--run", copied, "--name", "plain")
    finish(start(ROOT / "examples/guess_last_word.py", copied / "data/suite", guesses))
    prisme("eval", guesses, "--run", copied, "--name", "guess")
    prisme("report", copied)
    rows = [row for row in results(copied)["rows"] if row["split"] == "dev_iid"]
    assert [row["items"] for row in rows if row["system"] in ("patient", "plain", "guess")] == [
        10,
        10,
        10,
    ]
    assert len({row["exact_match"] for row in rows if row["system"] in ("plain", "matched")}) == 1
    assert "Dominates guess" in (copied / "report.html").read_text()
    write_jsonl(guesses, read_jsonl(guesses)[:3])
    prisme("eval", guesses, "--run", copied, "--name", "few", refused="lacks")


def test_stages_run_as_separate_jobs_and_reach_the_same_weights(prisme, tmp_path):
    prisme("run", *SMALL_RUN, "--out", tmp_path / "parts", "--stage", "A", refused="--stage data")
    prisme("run", *SMALL_RUN, "--out", tmp_path / "parts", "--stage", "data")
    prisme("run", *SMALL_RUN, "--out", tmp_path / "parts", "--stage", "B", refused="--stage A")
    with exclusive(tmp_path / "parts/work/frozen"):
        prisme("run", *SMALL_RUN, "--out", tmp_path / "parts", refused="another process is working")
    # No stage of training, calibration included, may need a split that is scored.
    for path in tmp_path.glob("parts/data/suite/dev_*"):
        path.unlink()
    for stage in "ABCD":
        said = prisme(
            "run", *SMALL_RUN, "--out", tmp_path / "parts", "--stage", stage, "--seed", 1
        ).err
        assert ("rollouts" in said) == (stage == "C")
    printed = prisme("run", *SMALL_RUN, "--out", tmp_path / "whole").out
    parts, whole = (
        (tmp_path / run / "seed-1/prisme/model.safetensors").read_bytes()
        for run in ("parts", "whole")
    )
    assert parts == whole and "best guess" in printed
    assert "actions per token" in prisme(*shlex.split(printed.splitlines()[-1])[2:]).err


def test_a_run_never_overwrites_another(prisme, copied, tmp_path):
    before = results(copied)
    prisme("run", "quick", "--out", copied, refused="name is 'smoke' there")
    prisme("run", copied, "adapter_training.steps=13", refused="adapter_training.steps is 6 there")
    prisme("run", copied, "seeds=[1,2,3]", refused="seeds is [1, 2] there")
    prisme("run", "smoke", "--out", tmp_path, refused="already holds other files")
    prisme("run", copied)
    assert results(copied) == before


def test_a_capped_stage_is_marked_incomplete(prisme, tmp_path):
    prisme("run", *SMALL_RUN, "caps.stages_b_to_d=1e-9", "--out", tmp_path)
    assert {verdict["reason"] for verdict in results(tmp_path)["verdicts"]} == {
        "stage B of prisme.seed-1 is incomplete"
    }


def test_the_replications_systems_with_a_lora_that_comes_late(prisme, base, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in documents(500)])
    settings = [*SMALL_RUN, "systems=[frozen,prisme,lora-tuned]", "seeds=[1,2]"]
    settings += [f"backbone.pretrained={base}", f"corpus.source={text}", "data.writes_text=true"]
    settings += ["data.prompts_space_before_digits=true", "data.adapter_items=32"]
    settings += [
        "evaluation.latency_items=2",
        "lora_tuned={max_seeds: 1, max_epochs: 1, learning_rates: [0.001]}",
    ]
    run = tmp_path / "run"
    prisme("run", *settings, "--out", run, "--system", "frozen", "--system", "prisme")
    assert not (run / "latency.json").exists()
    # Those of stages B, C and D and of the gate, once for both seeds.
    assert len(list(run.glob("states/*.safetensors"))) == 4
    prisme("run", run, "--stage", "bench")
    prisme("run", run)

    assert [path.parent.name for path in run.glob("seed-*/lora-tuned")] == ["seed-1"]
    against = {verdict["comparator"]: verdict["numbers"] for verdict in results(run)["verdicts"]}
    assert len(against["lora-tuned"]["within_seed"]) == 2
    assert against["lora-tuned"]["latency_ratio"] == against["frozen"]["latency_ratio"]
    assert "the held-out corpus" in (run / "tables.md").read_text()
    assert "lora-tuned was still improving" in (run / "report.html").read_text()
    assert {row["tokens"] for row in results(run)["cross_entropy"]} == {4 * 32}
    items = read_jsonl(run / "predictions/dev_iid/items.jsonl")
    ends = {(item["prompt"][-1], item["answer"].isdigit()) for item in items}
    assert ends == {(" ", True), (":", False)}


@pytest.mark.parametrize("source", ["smoke", "seed-1/prisme"])
def test_bench(prisme, study, tmp_path, source):
    source = source if source == "smoke" else study / source
    prisme(
        "bench",
        source,
        "--no-fast",
        "--items",
        2,
        "--tokens",
        2,
        "--repeats",
        1,
        "--json",
        tmp_path / "b.json",
    )
    rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert all(
        {"system", "router", "budget", "path", "ms_per_token", "ratio"} <= row.keys()
        for row in rows
    )
    assert rows[0]["system"] == "frozen"
    for row in rows[1:]:
        by_item = np.divide(row["item_ms"], rows[0]["item_ms"])
        assert row["ratio"] == pytest.approx(np.median(by_item), rel=1e-3)
    assert rows[1]["peak_memory_mb"] > rows[0]["peak_memory_mb"] > 0
    assert source != "smoke" or {
        row["mean_actions"] for row in rows if row["router"] == "value"
    } == {2}
