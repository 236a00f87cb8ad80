import json
import shlex
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from support import ROOT, documents, finish, read_jsonl, start, write_jsonl

from prisme_hf import PrismeError, SystemSpec, register_system
from prisme_hf.report.sections import score
from prisme_hf.report.table import Table
from prisme_hf.scoring.loading import load_system
from prisme_hf.scoring.operations import Operations
from prisme_hf.storage import exclusive
from prisme_hf.systems.registry import SYSTEMS

SMALL = ["smoke", "systems=[frozen,prisme]", "evaluation.regimes=[iid]"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.fixture
def copied(study, tmp_path):
    return shutil.copytree(study, tmp_path / "run")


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


def test_systems_share_their_stream_and_their_size(study):
    systems = {(record["system"], record["seed"]): record for record in results(study)["systems"]}
    adapters = ("prisme", "dense", "recurrent", "lora", "continued")
    streams = [
        {systems[name, seed]["stages"]["B"]["stream_hash"] for name in adapters} for seed in (1, 2)
    ]
    assert len(streams[0]) == len(streams[1]) == 1 and streams[0] != streams[1]
    assert (
        len({systems[name, 0]["stages"]["A"]["stream_hash"] for name in ("frozen", "matched")}) == 1
    )
    for key in (("matched", 0), ("dense", 1), ("recurrent", 1), ("lora", 1)):
        assert systems[key]["added_parameters"] == pytest.approx(
            systems["prisme", 1]["added_parameters"], rel=0.02
        )


def test_each_system_loads_alone(study, tmp_path):
    for folder in (study / "backbone", *(study / "seed-2").iterdir()):
        system = load_system(shutil.copytree(folder, tmp_path / folder.name))
        assert system.thinks == (folder.name in ("prisme", "dense", "recurrent"))
    frozen = load_file(study / "backbone/model.safetensors")
    inside = load_file(study / "seed-1/prisme/model.safetensors")
    assert all(inside[f"backbone.{name}"].equal(weight) for name, weight in frozen.items())


def test_the_report_is_rebuilt_from_predictions_alone(prisme, study, copied):
    for path in (*copied.rglob("*.safetensors"), copied / "results.json", copied / "report.html"):
        path.unlink()
    prisme("report", copied)
    assert results(copied) == results(study)
    verdicts = {verdict["claim"]: verdict["status"] for verdict in results(study)["verdicts"]}
    assert (
        "withheld" not in verdicts.values()
        and verdicts["H5: budget 0 preserves the backbone"] == "supported"
    )
    page = (copied / "report.html").read_text()
    assert page.index("Verdicts") < page.index("Controls") and "http" not in page


def test_an_incomplete_stage_withholds_only_what_rests_on_it(prisme, copied):
    path = copied / "seed-2/dense/training.json"
    record = json.loads(path.read_text())
    record["stages"]["B"]["complete"] = False
    path.write_text(json.dumps(record))
    prisme("report", copied)
    withheld = [v for v in results(copied)["verdicts"] if v["status"] == "withheld"]
    assert {(v["comparator"], v["reason"]) for v in withheld} == {
        ("dense", "stage B of dense.seed-2 is incomplete")
    }


def test_a_recurrent_win_is_in_the_first_lines_and_outputs_stay_text(prisme, copied):
    for path in copied.glob("predictions/*/recurrent*.jsonl"):
        hostile = {"correct": True, "text": "<script>alert(1)</script>\x1b"}
        write_jsonl(
            path, [row | hostile | {"prediction": row["answer"]} for row in read_jsonl(path)]
        )
    prisme("report", copied)
    page = (copied / "report.html").read_text()
    assert page.index("The recurrent adapter beats PRISME") < page.index("Verdicts")
    assert "<script>" not in page and "&lt;script&gt;" in page and "\x1b" not in page


def test_a_control_does_not_lose_because_calibration_gave_it_a_smaller_budget(prisme, copied):
    for system in ("prisme", "recurrent"):
        for path in copied.glob(f"predictions/*/{system}.*.jsonl"):
            enough = 1 if path.parent.name == "calibration" else 4
            rows = [
                row | {"correct": row["budget"] >= enough, "actions": row["budget"]}
                for row in read_jsonl(path)
            ]
            write_jsonl(path, rows)
    prisme("report", copied)
    figures = {v["comparator"]: v["figures"] for v in results(copied)["verdicts"]}
    assert "minus recurrent value 4: +0.0" in figures["recurrent"]
    assert " 4: +0.0" in figures["prisme"]
    assert any("recurrent adapter ties" in line for line in results(copied)["headline"])


@pytest.mark.parametrize(("saving", "status"), [(0.05, "supported"), (-0.05, "refuted")])
def test_h3_meets_the_controller_with_a_schedule_of_the_same_cost(prisme, copied, saving, status):
    """Loss falls in line with operations, and the controller is `saving` below that line.

    With the stop token it is as far on the other side, which must not decide the verdict.
    """
    record = json.loads((copied / "seed-1/prisme/training.json").read_text())
    operations = Operations(**record["operations"])
    full = operations.extra("uniform", 4, 4)
    for path in copied.glob("predictions/*/prisme.*.jsonl"):
        rows = read_jsonl(path)
        for row in rows:
            is_value = row["router"] == "value"
            # The controller takes 3 actions on the answer and 1 on EOS, so 2 a token.
            row |= {"tokens": 1, "actions": 3, "stop_actions": 1} if is_value else {}
            for loss, actions, gain in (("loss_without_stop", 3, saving), ("loss", 2, -saving)):
                spent = actions if is_value else row["budget"]
                cost = operations.extra(row["router"], row["budget"], spent)
                row[loss] = 2 - cost / full - is_value * gain * (1 + row["seed"] / 1000)
        write_jsonl(path, rows)
    prisme("report", copied)
    (h3,) = (verdict for verdict in results(copied)["verdicts"] if verdict["claim"][:2] == "H3")
    assert h3["status"] == status
    assert h3["numbers"]["loss_without_stop"]["mean"] == pytest.approx(-saving * 1.0015, abs=1e-9)
    assert h3["numbers"]["loss"]["mean"] == pytest.approx(saving * 1.0015, abs=1e-9)


def test_a_plugins_system_is_trained_scored_and_judged(prisme, tmp_path):
    study = ["run", *SMALL, "systems=[frozen,prisme,dora]", "--out", tmp_path]
    with mock.patch.dict(SYSTEMS):
        prisme(*study, refused="unknown system 'dora'")
        prisme(*study, "--plugin", ROOT / "examples/dora_system.py")
    before = results(tmp_path)
    records = {record["system"]: record for record in before["systems"]}
    assert len({records[name]["stages"]["B"]["stream_hash"] for name in ("prisme", "dora")}) == 1
    losses = {row["system"]: row["loss"] for row in before["rows"] if row["split"] == "dev_iid"}
    assert losses["dora"] != losses["frozen"] and records["dora"]["added_parameters"] > 0
    prisme("report", tmp_path)  # without the plugin
    assert results(tmp_path) == before and "dora" in {v["comparator"] for v in before["verdicts"]}


def test_a_systems_name_cannot_be_taken_or_leave_its_folder():
    for name, message in (("lora", "already named"), ("../up", "letters, digits")):
        with pytest.raises(PrismeError, match=message):
            register_system(type("Mine", (SystemSpec,), {"name": name}))


def test_an_interval_of_a_score_stays_a_percentage():
    frame = pd.DataFrame({"seed": [1, 1, 2, 2], "correct": [True, True, True, False]})
    assert score(frame, interval=True) == "75.0 [0.0, 100.0]"


def test_tables_escape_their_cells():
    table = Table("T", ["a"], [["x|y_<b>50%\n"]])
    assert r"| x\|y\_\<b\>50%\\n |" in table.markdown()
    assert r"y\_\ensuremath{<}b\ensuremath{>}50\%\textbackslash{}n" in table.latex()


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
    prisme("run", *SMALL, "--out", tmp_path / "parts", "--stage", "A", refused="--stage data")
    prisme("run", *SMALL, "--out", tmp_path / "parts", "--stage", "data")
    prisme("run", *SMALL, "--out", tmp_path / "parts", "--stage", "B", refused="--stage A")
    with exclusive(tmp_path / "parts/work/frozen"):
        prisme("run", *SMALL, "--out", tmp_path / "parts", refused="another process is working")
    # No stage of training, calibration included, may need a split that is scored.
    for path in tmp_path.glob("parts/data/suite/dev_*"):
        path.unlink()
    for stage in "ABCD":
        said = prisme("run", *SMALL, "--out", tmp_path / "parts", "--stage", stage, "--seed", 1).err
        assert ("rollouts" in said) == (stage == "C")
    printed = prisme("run", *SMALL, "--out", tmp_path / "whole").out
    parts, whole = (
        (tmp_path / run / "seed-1/prisme/model.safetensors").read_bytes()
        for run in ("parts", "whole")
    )
    assert parts == whole and "best guess" in printed
    assert "actions per token" in prisme(*shlex.split(printed.splitlines()[-1])[2:]).err


def test_a_run_never_overwrites_another(prisme, copied, tmp_path):
    before = results(copied)
    prisme("run", "quick", "--out", copied, refused="name is 'smoke' there")
    prisme("run", copied, "adapter_training.steps=13", refused="adapter_training.steps is 12 there")
    prisme("run", "smoke", "--out", tmp_path, refused="already holds other files")
    prisme("run", copied)
    assert results(copied) == before


def test_a_capped_stage_is_marked_incomplete(prisme, tmp_path):
    prisme(
        "run", *SMALL, "caps.stages_b_to_d=1e-9", "evaluation.latency_items=0", "--out", tmp_path
    )
    assert {verdict["reason"] for verdict in results(tmp_path)["verdicts"]} == {
        "stage B of prisme.seed-1 is incomplete"
    }


def test_a_pretrained_backbone_gets_adapters(prisme, base, tmp_path):
    systems = "systems=[frozen,prisme,lora,lora-time]"
    prisme(
        "run",
        "smoke",
        systems,
        "seeds=[1,2]",
        "evaluation.latency_items=0",
        f"backbone.pretrained={base}",
        "evaluation.regimes=[iid]",
        "--out",
        tmp_path,
    )
    assert not list((tmp_path / "backbone").glob("*.safetensors"))
    assert all(
        (tmp_path / "seed-1" / name / "adapter_config.json").exists()
        for name in ("prisme", "lora-time")
    )
    stages = {(r["system"], r["seed"]): r["stages"] for r in results(tmp_path)["systems"]}
    assert stages["prisme", 2]["states"] == stages["prisme", 1]["states"]
    assert stages["prisme", 2]["states"]["seconds"] > 0
    allowed = sum(stage["seconds"] for stage in stages["prisme", 2].values())
    pace = stages["lora", 2]["B"]["steps"] / stages["lora", 2]["B"]["seconds"]
    assert stages["lora-time", 2]["B"]["steps"] == round(allowed * pace)


def test_the_replications_systems_with_a_lora_that_comes_late(prisme, base, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in documents(500)])
    settings = [*SMALL, "systems=[frozen,prisme,lora-tuned]", "seeds=[1,2]"]
    settings += [f"backbone.pretrained={base}", f"corpus.source={text}", "data.writes_text=true"]
    settings += ["data.prompts_space_before_digits=true", "data.adapter_items=32"]
    settings += ["lora_tuned={max_seeds: 1, max_epochs: 1, learning_rates: [0.001]}"]
    run = tmp_path / "run"
    prisme("run", *settings, "--out", run, "--system", "frozen", "--system", "prisme")
    assert not (run / "latency.json").exists()
    # Those of stages B, C and D and of the gate, once for both seeds.
    assert len(list(run.glob("states/*"))) == 4
    prisme("run", run, "--stage", "bench")
    prisme("run", run)

    assert [path.parent.name for path in run.glob("seed-*/lora-tuned")] == ["seed-1"]
    against = {verdict["comparator"]: verdict["numbers"] for verdict in results(run)["verdicts"]}
    assert len(against["lora-tuned"]["within_seed"]) == 2
    assert against["lora-tuned"]["latency_ratio"] == against["frozen"]["latency_ratio"]
    assert "the held-out corpus" in (run / "tables.md").read_text()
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
