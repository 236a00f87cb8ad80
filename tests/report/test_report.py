"""Reports of the shared study, whose stored predictions each test changes in a copy."""

import json
import re

import pandas as pd
import pytest
from support import read_jsonl, results, write_jsonl

from prisme_hf.evaluation.operations import Operations
from prisme_hf.report.rendering import Table
from prisme_hf.report.suite import exact_match
from prisme_hf.storage import read_json


def test_the_report_is_rebuilt_from_predictions_alone(prisme, study, copied, with_figures):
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
    assert page.count("<img") == 2 and "best guess" in (copied / "accuracy.svg").read_text()


def test_the_report_counts_what_the_marks_trained_on_too(study):
    stages = read_json(study / "seed-1/prisme/training.json")["stages"]
    glance, marks = stages["B"], stages["marks"]
    tables = (study / "tables.md").read_text()
    assert f"{glance['tokens']:,} + {marks['tokens']:,}" in tables
    assert re.search(rf"of {glance['steps']} \+ \d+ of {marks['steps']} ", tables)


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


def test_an_interval_of_a_score_stays_a_percentage():
    frame = pd.DataFrame({"seed": [1, 1, 2, 2], "correct": [True, True, True, False]})
    assert exact_match(frame) == "75.0 [0.0, 100.0]"


def test_tables_escape_their_cells():
    table = Table("T", ["a"], [["x|y_<b>50%\n"]])
    assert r"| x\|y\_\<b\>50%\\n |" in table.markdown()
    assert r"y\_\ensuremath{<}b\ensuremath{>}50\%\textbackslash{}n" in table.latex()
