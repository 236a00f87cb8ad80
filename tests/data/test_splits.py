"""A source is read for a purpose: test rows never train, and training rows are not scored."""

import json
import sys
import zipfile

import datasets
import pytest
from support import write_jsonl

from prisme_hf import PrismeError
from prisme_hf.data.columns import Columns
from prisme_hf.data.documents import DocumentSource
from prisme_hf.data.splits import split_of
from prisme_hf.tasks.metrics import Scorer
from prisme_hf.tasks.sources import read_examples


def rows(name):
    return [{"prompt": name, "answer": "a"}]


def read_both(source):
    return [
        [e.prompt for e in read_examples(source, purpose=p)] for p in ("training", "evaluation")
    ]


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "test.csv myTestSet.csv testset.csv held-out.csv test/0.csv train_test.csv"),
        ("validation", "dev-v1.1.json valid1.csv eval_data.csv"),
        ("train", "train-00000-of-00001.parquet TrainingData.csv train_test_split/train.csv"),
        (None, "latest.csv testimonials.csv devices.csv values.csv contest/data.csv"),
    ],
)
def test_names_say_their_split(split, names):
    assert {split_of(name) for name in names.split()} == {split}


@pytest.mark.parametrize(
    ("names", "trained", "scored"),
    [
        ("data test", "data", "test"),
        ("dev sample test train", "train", "test"),
        ("train validation", "train", "validation"),
        ("a b", "a b", "a b"),
        ("train", "train", "train"),
    ],
)
def test_every_kind_of_source_keeps_its_splits_apart(tmp_path, names, trained, scored):
    expected = [trained.split(), scored.split()]
    (folder := tmp_path / "rows").mkdir()
    (folder / "~$open.xlsx").write_bytes(b"\x04user")
    for name in names.split():
        write_jsonl(folder / f"{name}.jsonl", rows(name))
    assert read_both(folder) == expected
    column = [rows(name)[0] | {"Split": name} for name in names.split()]
    assert read_both(column) == expected
    assert len(read_examples(column, Columns(has_answers=False), "evaluation")) == len(column)
    if all(map(split_of, names.split())):
        splits = {name: rows(name) for name in names.split()}
        (tmp_path / "all.json").write_text(json.dumps(splits))
        assert read_both(tmp_path / "all.json") == read_both(splits) == expected


def test_a_source_of_test_rows_alone_is_not_trained_on(tmp_path):
    write_jsonl(tmp_path / "test.jsonl", rows("test"))
    with pytest.raises(PrismeError, match=r"only test or validation rows \(test.jsonl\)"):
        read_examples(tmp_path)
    assert read_examples(tmp_path / "test.jsonl")


def test_a_test_split_whose_labels_are_hidden_is_predicted_but_not_scored():
    def split(name, label):
        features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(num_classes=2)}
        return datasets.Dataset.from_list(
            [{"text": name, "label": label}], datasets.Features(features)
        )

    splits = datasets.DatasetDict(
        train=split("a", 0), validation=split("b", 1), test=split("c", -1)
    )
    assert read_both(splits) == [["a"], ["b"]]
    assert read_examples(splits, Columns(has_answers=False), "evaluation")[0].prompt == "c"


def test_a_corpus_leaves_out_the_test_files_beside_its_training_files(tmp_path):
    for name in ("wiki.train", "wiki.test"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert list(DocumentSource(str(tmp_path)).documents("")) == ["wiki.train"]


@pytest.mark.parametrize(
    ("package", "extra"), [("python_calamine", "workbooks"), ("evaluate", "metrics")]
)
def test_a_missing_extra_is_named(package, extra, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / "a.xlsx").touch()
    with pytest.raises(PrismeError, match=rf"prisme-hf\[{extra}\]"):
        Scorer(["bleu"]) if extra == "metrics" else read_examples(tmp_path / "a.xlsx")


def test_a_workbooks_sheets_may_be_its_splits(tmp_path):
    cell = (
        '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    )
    row = "<table:table-row>{}{}</table:table-row>".format
    header = row(cell("prompt"), cell("answer"))
    sheets = (
        f'<table:table table:name="{name}">{header}{row(cell(name), cell("a"))}</table:table>'
        for name in ("Sheet1", "Test set")
    )
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", "".join(sheets))
    assert read_both(tmp_path / "a.ods") == [["Sheet1"], ["Test set"]]
