import csv
import math
import shutil
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from unittest.mock import patch

import pytest
from forking import finished
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, copy_task, read_jsonl, write_jsonl

import prisme_hf
from prisme_hf.api import predict as module
from prisme_hf.api.generate import answer
from prisme_hf.data.records import JSON
from prisme_hf.data.writing import write_rows
from prisme_hf.inference.loading import load_system
from prisme_hf.inference.system import Dial

MODEL = ROOT / "tests/fixtures/format-1/run/seed-1/prisme"
ROWS = [
    {"Row Id": f"00{n}", "Prompt": row["prompt"] * (1 + n % 3), "size": n or None}
    for n, row in enumerate(copy_task(7))
]


def test_rows_keep_their_order_and_columns_and_get_generates_answers(prisme, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    command = ["predict", MODEL, "--data", data, "--budget", 3, "--router", "uniform", "--out"]
    assert "7 rows are in" in prisme(*command, tmp_path / "out.jsonl").out
    system = load_system(MODEL)
    for row, written in zip(ROWS, read_jsonl(tmp_path / "out.jsonl"), strict=True):
        alone = answer(system, row["Prompt"], Dial("uniform", 3))
        added = (alone.text.strip(), 3 * len(alone.ids), alone.cut_short)
        assert written == row | dict(zip(module.ADDED, added, strict=True))
    prisme(*command, tmp_path / "out.csv")
    table = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [(row["Row Id"], row["size"]) for row in table][:2] == [("000", ""), ("001", "1")]
    prisme(*command, data, refused="already exists")
    again = ["predict", MODEL, "--data", tmp_path / "out.csv", "--out", tmp_path / "again.csv"]
    prisme(*again, refused="the column prediction would be overwritten")


def test_it_goes_on_where_it_was_stopped_even_if_started_twice(tmp_path, monkeypatch):
    expected = prisme_hf.predict(MODEL, ROWS)
    calls = []

    def run():
        with suppress(KeyboardInterrupt):
            return prisme_hf.predict(MODEL, ROWS, tmp_path / "out.jsonl")

    def answer_chunk(*arguments, real=module._answer):
        calls.append(len(calls) + 1)
        if calls[-1] == 2:  # a second run starts, answers this chunk too, and is stopped
            run()
        elif calls[-1] in (4, 5):
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(module, "CHUNK_ROWS", 2)
    monkeypatch.setattr(module, "_answer", answer_chunk)
    assert run() is None
    assert run() == expected == read_jsonl(tmp_path / "out.jsonl")
    assert len(calls) == 5 + 2
    assert list(tmp_path.iterdir()) == [tmp_path / "out.jsonl"]


def test_two_ranks_finish_what_one_began(tmp_path):
    rows = [{"prompt": f"Code: x = {n}."} for n in range(3 * module.CHUNK_ROWS + 1)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    out = tmp_path / "out.jsonl"
    expected = prisme_hf.predict(MODEL, rows, max_new_tokens=1)
    marked = [{"prediction": "from the first run"}] * module.CHUNK_ROWS
    marked = [cells | {"prediction_cut_short": False} for cells in marked]
    stopped = patch.object(module, "_answer", side_effect=[marked, KeyboardInterrupt])
    with stopped, pytest.raises(KeyboardInterrupt):
        prisme_hf.predict(MODEL, data, out, max_new_tokens=1)
    finished(lambda: prisme_hf.predict(MODEL, data, out, max_new_tokens=1), ranks=2)
    first = [row | cells for row, cells in zip(rows, marked, strict=False)]
    assert read_jsonl(out) == first + expected[len(first) :]
    assert sorted(tmp_path.iterdir()) == [out, data]


def test_a_file_that_appears_meanwhile_is_kept_and_so_are_the_answers(tmp_path, monkeypatch):
    out = tmp_path / "out.jsonl"

    def answer_chunk(*arguments, real=module._answer):
        out.write_text("mine")
        return real(*arguments)

    monkeypatch.setattr(module, "_answer", answer_chunk)
    with pytest.raises(prisme_hf.PrismeError, match="appeared while"):
        prisme_hf.predict(MODEL, ROWS, out)
    assert out.rename(tmp_path / "mine").read_text() == "mine"
    assert prisme_hf.predict(MODEL, ROWS, out) == read_jsonl(out)


def test_saved_columns_and_labels_are_used(tmp_path, monkeypatch):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    prompting = load_system(MODEL).prompting
    replace(prompting, prompt_column="title", labels=(" 4", " 7")).save(folder)
    monkeypatch.setattr("prisme_hf.inference.texts.SHUT_BELOW", -math.inf)
    (row,) = prisme_hf.predict(folder, [{"title": "Code: x = 4.", "text": "A body."}])
    system = load_system(folder)
    alone = answer(system, "Code: x = 4.", system.dial())
    assert row["prediction"] == alone.text.strip() and row["prediction"] in ("4", "7")
    assert row["prediction_probability"] == pytest.approx(alone.probability)


@pytest.mark.parametrize("kind", [".csv", ".tsv"])
@given(cells=st.lists(st.text('a ,"\t\r\n=é\\'), min_size=1, max_size=3))
def test_a_tables_cells_come_back_as_they_were(tmp_path_factory, kind, cells):
    path = tmp_path_factory.mktemp("table") / f"out{kind}"
    write_rows(path, [{"note": cell, "said": "x"} for cell in cells], "said")
    with path.open(newline="", encoding="utf-8") as lines:
        read = csv.DictReader(lines, delimiter="," if kind == ".csv" else "\t")
        assert [row["note"] for row in read] == cells


def test_json_numbers_keep_every_digit(tmp_path):
    line = '{"at": 1709553600.123456789, "in": [1.50, {"x": 1e400}, 12345678901234567890, true]'
    row = JSON.decode(line + "}") | {"price": Decimal("0.10"), "gap": math.nan, "raw": b"\xff"}
    write_rows(tmp_path / "out.jsonl", [row], "")
    rest = ', "price": 0.10, "gap": null, "raw": "/w=="}\n'
    assert (tmp_path / "out.jsonl").read_text() == line + rest


def test_only_a_generated_formula_is_guarded(tmp_path):
    texts = ["=1+1", "@a", "-a", "+A1", "-3.5", "a=b"]
    write_rows(tmp_path / "out.csv", [{"given": text, "said": text} for text in texts], "said")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["given"] for row in rows] == texts
    assert [row["said"] for row in rows] == ["'=1+1", "'@a", "'-a", "'+A1", "-3.5", "a=b"]
