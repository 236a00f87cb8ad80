"""Questions over passages, from `fit` to what `predict`, `eval` and the report give."""

import csv
import json
import random
import re
import shutil

import pytest
from support import EDITOR, read_jsonl, write_jsonl

import prisme_hf
from prisme_hf.data.prompting import Prompting


def rows_of(count, seed=0):
    rng = random.Random(seed)
    names = (["".join(rng.choices("bcdfg", k=3)) for _ in "ab"] for _ in range(count))
    return [
        {
            "Context": [{"title": a, "text": f"print {b}."}],
            "question": "x?",
            "answer": "yes" if n % 5 == 0 else b,
            "Kind": ("span", "other")[n % 5 == 0],
        }
        for n, (a, b) in enumerate(names)
    ]


def is_span(row, text):
    (passage,) = row["Context"]
    return text == "yes" or text in f"{passage['title']}: {passage['text']}\n\nx?"


@pytest.fixture(scope="module")
def fitted(base, tmp_path_factory):
    """Do not change it."""
    out = tmp_path_factory.mktemp("spans")
    return prisme_hf.fit(base, rows_of(80), out, steps=26, batch_size=4, compare="lora", **EDITOR)


def test_every_system_answers_with_a_span_and_the_trained_ones_are_calibrated(fitted):
    prompts = {
        i["id"]: i["prompt"] for i in read_jsonl(fitted.folder / "predictions/held_out/items.jsonl")
    }
    for line in read_jsonl(fitted.folder / "predictions.jsonl"):
        assert line["prediction"] in prompts[line["id"]] or "yes".startswith(line["prediction"])
    assert all(row["span_f1"] >= row["exact_match"] for row in fitted.rows)
    assert "span_f1" in {row["metric"] for row in fitted.comparisons}
    for folder in (fitted.adapter, fitted.folder / "lora"):
        saved = Prompting.load(folder / "prompting.json")
        assert saved.spans and saved.other_answers == (" yes",) and saved.scaling


def test_predict_eval_and_the_cards_pipeline_agree(fitted, prisme, tmp_path, monkeypatch, capsys):
    rows = rows_of(10, seed=1)
    answered = prisme_hf.predict(fitted.adapter, rows, max_new_tokens=30)
    assert all(is_span(row, row["prediction"]) for row in answered)
    assert all(0 < row["prediction_probability"] < 1 for row in answered)
    free = prisme_hf.predict(fitted.adapter, rows, budget=0, open_answers=True)
    assert not all(is_span(row, row["prediction"]) for row in free)

    flags = ["--eval-data", write_jsonl(tmp_path / "rows.jsonl", rows), "--max-new-tokens", 30]
    flags += ["--group-by", "kind", "--out", tmp_path / "a.csv", "--json", tmp_path / "a.json"]
    said = prisme("eval", fitted.adapter, *flags).out
    assert "SQuAD F1" in said and "by group" in said
    written = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    for row, other in zip(written, answered, strict=True):
        assert (row["Kind"], row["prediction"]) == (other["Kind"], other["prediction"])
        assert float(row["prediction_probability"]) == pytest.approx(
            other["prediction_probability"], abs=1e-4
        )
    groups = json.loads((tmp_path / "a.json").read_text())["rows"][-1]["groups"]
    right = [row["prediction"] == row["answer"] for row in written if row["Kind"] == "span"]
    assert (groups["span"]["items"], groups["span"]["exact_match"]) == (8, sum(right) / 8)
    prisme("eval", fitted.adapter, *flags, refused="already exists")

    monkeypatch.chdir(fitted.adapter)
    exec(re.search(r"```python\n(.*?)```", (fitted.adapter / "README.md").read_text(), re.S)[1], {})
    (same,) = prisme_hf.predict(".", [{"context": "Your context", "question": "Your question"}])
    assert capsys.readouterr().out == same["prediction"] + "\n"


def test_the_report_shows_abstention_and_learning_curves(fitted, prisme, with_figures):
    assert "Confidence: the more probable half" in prisme("report", fitted.folder).out
    page = (fitted.folder / "report.html").read_text()
    assert 'alt="Accuracy against the share answered"' in page and 'alt="Learning curves"' in page
    assert "least probability" in page


def test_the_summary_names_the_best_budget_and_why_answers_were_wrong(fitted, prisme, tmp_path):
    split = shutil.copytree(fitted.folder, tmp_path / "out") / "predictions/held_out"

    def rewrite(name, change):
        write_jsonl(split / name, [line | change(line) for line in read_jsonl(split / name)])

    wrong = {"text": "zz", "prediction": "zz", "correct": False}
    rewrite("frozen.jsonl", lambda _: wrong | {"cut_short": True})
    rewrite(
        "prisme.seed-1.jsonl",
        lambda n: {"prediction": n["answer"], "correct": True} if n["budget"] == 2 else wrong,
    )
    rewrite("items.jsonl", lambda _: {"prompt": "Before. " * 50 + "\nWho ran?\n" + "After. " * 50})
    said = prisme("report", tmp_path / "out").out
    assert "The best budget is 2, with 100.0 %" in said
    assert "100.0 % of the frozen model's answers were cut short" in said
    assert "<td>Who ran?</td>" in (tmp_path / "out/report.html").read_text()


def test_copies_of_a_row_leave_evals_interval_as_it_was(fitted, prisme, tmp_path):
    def interval(copies):
        data = write_jsonl(tmp_path / "rows.jsonl", rows_of(4, seed=2) * copies)
        prisme(
            "eval",
            fitted.adapter,
            "--eval-data",
            data,
            "--budget",
            1,
            "--json",
            tmp_path / "e.json",
        )
        (row,) = json.loads((tmp_path / "e.json").read_text())["rows"]
        assert row["items"] == 4 * copies
        return row["exact_match_low"], row["exact_match_high"]

    assert interval(5) == pytest.approx(interval(1))
