import csv

import pytest
from support import ROOT, copy_task, read_jsonl, write_jsonl

import prisme_hf
from prisme_hf.scoring.loading import load_system
from prisme_hf.scoring.system import Dial
from prisme_hf.tools import predict as module
from prisme_hf.tools.answer import answer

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


def test_it_goes_on_where_it_was_stopped(tmp_path, monkeypatch):
    expected = prisme_hf.predict(MODEL, ROWS)
    chunks = []

    def stop_at_the_third(system, chunk, *arguments, real=module.predict_examples, **options):
        chunks.append(chunk[0].id)
        if len(chunks) == 3:
            raise KeyboardInterrupt
        return real(system, chunk, *arguments, **options)

    monkeypatch.setattr(module, "CHUNK_ROWS", 2)
    monkeypatch.setattr(module, "predict_examples", stop_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        prisme_hf.predict(MODEL, ROWS, tmp_path / "out.jsonl")
    (journal,) = tmp_path.iterdir()
    journal.write_text(journal.read_text() + '[["half a li')
    assert prisme_hf.predict(MODEL, ROWS, tmp_path / "out.jsonl") == expected
    assert chunks == ["0", "2", "4", "4", "6"]
    assert list(tmp_path.iterdir()) == [tmp_path / "out.jsonl"]
