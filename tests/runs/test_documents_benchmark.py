"""The benchmark of long documents, on a tiny model."""

from argparse import Namespace
from functools import partial
from importlib import import_module
from random import Random

import pytest
from support import EDITOR, ROOT, write_jsonl

from prisme_hf import fit
from prisme_hf.data.examples import Example
from prisme_hf.data.sentences import sentences_of
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json, write_json

PROSE = [("The river turns.", 5), ("It goes north.", 4), ("So do we.", 3)]


@pytest.fixture
def documents(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    module = import_module("documents")
    monkeypatch.setattr(module, "sentences_of_prose", lambda _: PROSE)
    return module


@pytest.fixture
def tables(documents):
    return import_module("documents_table")


def stories(numbers):
    places = ["in", "out"]
    return [
        {"prompt": f"Box {n} is red. It is {places[n % 2]}.\nWhere:", "answer": places[n % 2]}
        for n in numbers
    ]


@pytest.mark.parametrize("seed", range(5))
def test_burying_keeps_the_facts_in_order_and_the_question_last(documents, seed):
    facts = ["A is left of B.", "B is above C.", "C is below D."]
    example = Example("1", " ".join(facts) + "\nWhere is A?\nAnswer:", "left")
    story, question = documents.buried(example, PROSE, 24, Random(seed)).prompt.split("\n", 1)
    sentences = sentences_of(story)
    assert [each for each in sentences if each not in dict(PROSE)] == facts
    assert sum(dict(PROSE).get(each, 0) for each in sentences) == 24
    assert question == "Where is A?\nAnswer:"


def test_numbered_tasks_weigh_alike_in_their_mean_at_the_lengths_that_all_have(tables, tmp_path):
    scored = {"box1": {0: "1111", 50: "11"}, "box3": {0: "10"}, "bag": {0: "0"}}
    for name, by_length in scored.items():
        lengths = {
            str(length): {"tokens": [9] * len(digits), "correct": {"value 8": [digits]}}
            for length, digits in by_length.items()
        }
        write_json(tmp_path / f"{name}.json", {"prisme": {"lengths": lengths}})
    lines = tables.table(tmp_path).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["`bag`", "0.0 on 1", ""],
        ["`box1`", "100.0 on 4", "100.0 on 2"],
        ["`box3`", "50.0 on 2", ""],
        ["mean of `box1, 3`", "75.0 on 4", ""],
    ]


def test_a_lora_is_drawn_beside_its_own_task_and_never_a_wider_mean(documents, tmp_path):
    correct = {documents.dial_key(*dial): ["1"] for _, *dial in documents.CONDITIONS.values()}
    scores = {"lengths": {"0": {"tokens": [9], "correct": correct}}}
    write_json(tmp_path / "box1.json", {"prisme": scores})
    write_json(tmp_path / "box2.json", {"prisme": scores, "lora-tuned": scores})
    picture = import_module("documents_plot")
    panels = picture.plot(picture.panels_of(tmp_path)).axes
    last_lines = {axes.get_title(): axes.lines[-1].get_label() for axes in panels}
    assert last_lines == {"box1, 2": "controller", "box2": "tuned LoRA"}


def test_scores_are_the_fits_own_and_no_row_is_scored_twice(
    base, documents, tables, monkeypatch, tmp_path
):
    panel = import_module("task_panel")
    monkeypatch.setattr(panel, "fit", partial(fit, steps=2, batch_size=4, **EDITOR))
    monkeypatch.setattr(panel, "harms", lambda *_: {})
    (task := tmp_path / "tasks/boxes").mkdir(parents=True)
    write_jsonl(task / "train.jsonl", stories(range(40)))
    write_jsonl(task / "dev.jsonl", stories(range(40, 44)))
    folders = f"{task.parent} --out {tmp_path} --results {tmp_path} --model {base}"
    options = "--seeds 2 --rivals lora-tuned --lora-core-hours 1e-9"
    monkeypatch.setattr("sys.argv", f"panel {folders} {options}".split())
    panel.main()

    asked = Namespace(rows=0)
    are_right = documents.are_right

    def counted(*arguments):
        asked.rows += 1
        return are_right(*arguments)

    monkeypatch.setattr(documents, "are_right", counted)
    path = tmp_path / "documents/boxes.json"
    for folder, items in [("boxes", 1), ("rivals/boxes", 4), ("boxes", 9)]:
        documents.measure(Run.open(tmp_path / folder), path, items, [0, 40])
    assert asked.rows == 2 * 2 * 4

    for condition in (documents.DEFAULT, ("prisme", "uniform", 2), documents.LORA):
        plain, long = tables.by_length(read_json(path), condition)
        own = import_module("panel_table").by_seed(
            read_json(tmp_path / "boxes.json"), "dev", condition
        )
        assert list(map(documents.flags_as_digits, plain.correct)) == [s["correct"] for s in own]
        assert long.tokens > plain.tokens and long.correct.shape == plain.correct.shape
    assert "`boxes`, tuned LoRA" in tables.table(path.parent)


def test_a_fit_that_compares_with_a_lora_is_scored_beside_it(base, documents, tmp_path):
    rows = tmp_path / "boxes.jsonl"
    write_jsonl(rows, stories(range(40)))
    fit(base, rows, tmp_path / "fit", steps=2, batch_size=4, compare="lora-tuned", **EDITOR)
    documents.measure(Run.open(tmp_path / "fit"), tmp_path / "boxes.json", 1, [0])
    assert set(read_json(tmp_path / "boxes.json")) == {"prisme", "lora-tuned"}
