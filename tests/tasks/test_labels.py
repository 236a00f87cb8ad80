"""What a task's rows say of how to prompt: a closed set of answers, a separator, the columns."""

import pytest
from support import ROOT, small_tokenizer

from prisme_hf import PrismeError
from prisme_hf.data.columns import Columns
from prisme_hf.data.prompting import Prompting
from prisme_hf.tasks.labels import closed_set
from prisme_hf.tasks.metrics import is_match, token_f1
from prisme_hf.tasks.sources import read_examples
from prisme_hf.tasks.task import DataUse
from prisme_hf.tasks.user import TaskSpec, UserTask

COLOURS = ("blue", "green", "red")


@pytest.fixture(scope="module")
def tokenizer():
    return small_tokenizer()


def rows_of(prompt, answer, names=("text", "label")):
    return [dict(zip(names, (prompt(n), answer(n)), strict=True)) for n in range(60)]


def prompting_of(tokenizer, rows, **spec):
    task = UserTask(ROOT, TaskSpec(data="rows", version=2, **spec), DataUse(), sources=(rows, {}))
    return task.prompting(tokenizer)


def colour(n):
    return COLOURS[n % 3]


@pytest.mark.parametrize(
    ("prompt", "answer", "column", "labels"),
    [
        ("Thing {}".format, colour, "answer", (" blue", " green", " red")),
        ("Is {} red, green or blue?".format, colour, "answer", (" blue", " green", " red")),
        ("Thing {}".format, lambda n: n % 3, "label", (" 0", " 1", " 2")),
        ("Thing {}".format, lambda n: n % 2, "answer", (" 0", " 1")),
        ("Count {}".format, lambda n: n % 3, "answer", ()),
        (lambda n: f"Thing {n} is {colour(n).title()}.", colour, "label", ()),
        ("Thing {}".format, lambda n: colour(n) if n > 5 else "x" * (n + 1), "label", ()),
        (lambda n: f"Thing {n % 12}", lambda n: "x" * (n % 12 + 1), "label", ()),
    ],
    ids=["words", "options", "ids", "binary", "numbers", "copied", "long tail", "repeated rows"],
)
def test_only_answers_that_new_rows_will_keep_to_are_closed(prompt, answer, column, labels):
    rows = rows_of(prompt, answer, ("text", column))
    assert closed_set(read_examples(rows, Columns("text", column)), column) == labels


def test_a_bare_text_is_trained_and_asked_with_one_separator(tokenizer):
    prompting = prompting_of(tokenizer, rows_of("Thing {}".format, colour))
    assert prompting.labels == (" blue", " green", " red")
    for text in ("Sky", "Sky \n", "Sky\nAnswer:"):
        rows = prompting.encode(tokenizer, read_examples([{"text": text, "label": "blue"}]))
        prompt, answer = rows.pair(0)
        assert tokenizer.decode(prompt) == "Sky\nAnswer:"
        assert tokenizer.decode(answer) == " blue<|endoftext|>"
        assert prompting.encode_prompts(tokenizer, [text]) == [prompt]


@pytest.mark.parametrize(
    ("prompt", "column"),
    [("The {}:", "answer"), ("{} + 1 = ", "answer"), ("{} is", "answer"), ("No. {}", "completion")],
)
def test_a_cue_or_a_completion_gets_no_separator(tokenizer, prompt, column):
    assert not prompting_of(tokenizer, rows_of(prompt.format, colour, ("prompt", column))).separator


def test_a_script_without_spaces_gets_none_before_its_answer():
    assert read_examples([{"question": "到哪里。", "answer": "北门"}])[0].answer == "北门"


def test_the_columns_of_training_are_saved_and_come_first(tokenizer, tmp_path):
    rows = rows_of("Thing {}".format, colour, ("Title", "Kind"))
    trained = prompting_of(tokenizer, rows, prompt_column="Title", answer_column="Kind")
    trained.save(tmp_path)
    assert Prompting.load(tmp_path / "prompting.json") == trained
    rows = [{"title": "a", "text": "b", "kind": "c", "label": "d"}, {"text": "e", "label": "f"}]
    examples = read_examples(rows, trained.columns(Columns()))
    assert [(e.prompt, e.answer) for e in examples] == [("a", " c"), ("e", " f")]


def test_every_rare_label_is_in_the_set_and_among_the_first_training_rows(tokenizer):
    rows = [
        {"text": f"Thing {n}", "label": "x" * (n + 1) if n < 9 else colour(n)} for n in range(200)
    ]
    task = UserTask(ROOT, TaskSpec(data="rows", version=2), DataUse(), sources=(rows, {}))
    labels = task.prompting(tokenizer).labels
    assert len(labels) == 12 and {e.answer for e in task.examples["training"][:12]} == set(labels)


def test_accents_match_however_they_are_encoded(tokenizer):
    spellings = ["café", "cafe\u0301", "café", "thé"]
    rows = rows_of("Thing {}".format, lambda n: spellings[n % 4])
    prompting = prompting_of(tokenizer, rows)
    assert prompting.labels == (" café", " thé")
    composed, decomposed = examples = read_examples(rows[:2])
    assert len(set(map(tuple, prompting.encode(tokenizer, examples).answers()))) == 1
    assert prompting.reference(decomposed) == prompting.final_answer(composed.answer)
    assert is_match(*spellings[:2]) and token_f1(*spellings[:2]) == 1


def test_a_stored_task_that_was_read_as_western_text_still_is(tmp_path):
    lines = "".join(f"Thing {n},thé\n" for n in range(10))
    (path := tmp_path / "a.csv").write_text(f"text,label\n{lines}", "cp1252")
    stored = UserTask(ROOT, TaskSpec(data=str(path)), DataUse())
    assert stored.examples["training"][0].answer == " thé"
    with pytest.raises(PrismeError, match="--encoding"):
        UserTask(tmp_path, TaskSpec(data=str(path), version=2), DataUse()).build()
