import json
from collections import Counter
from itertools import product
from random import Random

import pytest
from solver import chains, solve
from support import ROOT, SMALL_SUITE, read_jsonl, small_tokenizer

from prisme_hf import PrismeError, SuiteBuilder, load_suite
from prisme_hf.storage import sha256_file
from prisme_hf.suite import generate, splits
from prisme_hf.suite.folder import read_split, write_suite
from prisme_hf.suite.splits import FAMILIES, SPLIT_NAMES, SuiteSpec

WORDINGS = [*product(FAMILIES, range(5)), *product(splits.TRAINED_FAMILIES, range(5, 9))]


@pytest.mark.parametrize(("family", "template"), WORDINGS)
def test_a_solver_that_reads_the_text_finds_exactly_the_answer(family, template):
    for depth, turn in product(range(1, 7), range(40)):
        problem = FAMILIES[family](Random(f"{depth} {turn}"), template, depth, turn)
        assert solve(family, problem.question) == ([str(problem.answer)], depth), problem.question


@pytest.mark.parametrize("family", ["bind", "compose"])
def test_distractor_chains_are_as_long_as_the_true_one(family):
    for template, depth in product(range(5), range(1, 7)):
        lengths = Counter(
            n
            for _, n in chains(
                FAMILIES[family](Random(depth), template, depth, 0).question
            ).values()
        )
        assert lengths == dict.fromkeys(range(1, depth + 1), 3)


def test_suite_v1(prisme, tmp_path):
    """The full suite: any process writes these bytes, splits are apart, and guessing fails."""
    prisme("suite", "--out", tmp_path, "--protocol", ROOT / "protocol")
    manifest = json.loads((tmp_path / "manifest.json").read_text())["splits"]
    pinned = json.loads((ROOT / "tests/fixtures/suite_v1.json").read_text())
    assert {name: entry["sha256"] for name, entry in manifest.items()} == pinned
    assert not list(tmp_path.glob("test*"))
    seen = set()
    for split in splits.plan_splits(SuiteSpec()):
        assert manifest[split.name]["items"] == split.items
        for scores in manifest[split.name]["guesses"].values():
            assert max(scores.values()) <= scores["uniform"] + 0.05
        if not splits.is_test(split.name):
            items = read_jsonl(path := tmp_path / f"{split.name}.jsonl")
            assert sha256_file(path) == pinned[split.name]
            cells = Counter((item["family"], item["template"], item["depth"]) for item in items)
            assert set(cells) == set(split.cells) and max(cells.values()) - min(cells.values()) <= 1
            texts = {item["prompt"] + item["answer"] for item in items}
            assert len(texts) == len(items) and not texts & seen
            seen |= texts


def test_reserved_wordings_reach_the_test_split_alone(tmp_path):
    spec = SMALL_SUITE.model_copy(update={"regime_items": 40, "test_templates": (5, 6)})
    used = {
        split.name: {item["template"] for item in split.items}
        for split in generate.generate_splits(spec)
    }
    assert used.pop("test_template") == {5, 6}
    assert set().union(*used.values()) == {0, 1, 2, 3, 4}
    write_suite(tmp_path, spec)
    assert SuiteSpec(**write_suite(tmp_path, spec)["spec"]) == spec
    with pytest.raises(PrismeError, match="holds other data"):
        write_suite(tmp_path, spec.model_copy(update={"test_templates": (3, 4)}))


def test_a_cell_that_runs_dry_is_named(monkeypatch):
    monkeypatch.setitem(FAMILIES, "fsm", lambda *_: splits.fsm.sample(Random(0), 0, 1, 0))
    with pytest.raises(PrismeError, match="family fsm, template 0, depth 2"):
        next(generate.generate_splits(SMALL_SUITE))


def test_the_builder_gives_the_rows_of_the_files(tmp_path):
    write_suite(tmp_path, SMALL_SUITE)
    rows = load_suite("dev_depth", **SMALL_SUITE.model_dump())
    assert rows.column_names == ["id", "family", "template", "depth", "prompt", "answer"]
    assert rows.to_list() == read_split(tmp_path, "dev_depth")
    assert tuple(SuiteBuilder.builder_configs) == SPLIT_NAMES
    with pytest.raises(PrismeError, match=r"unknown split 'dev'.*dev_iid"):
        load_suite("dev")


def test_other_data_is_never_overwritten_or_trusted(tmp_path):
    write_suite(tmp_path, SMALL_SUITE)
    (tmp_path / "dev_iid.jsonl").write_text("{}\n")
    with pytest.raises(PrismeError, match="does not match its hash"):
        read_split(tmp_path, "dev_iid")
    with pytest.raises(PrismeError, match="holds other data"):
        write_suite(tmp_path, SMALL_SUITE)


def test_the_tokenizer_splits_digits_and_loses_nothing():
    tokenizer, text = small_tokenizer(), "x = 2026; naïve 🙂\n\t ok"
    assert tokenizer.decode(tokenizer(text).input_ids) == text
    assert [tokenizer.decode([token]) for token in tokenizer(" 2026").input_ids] == [
        " 2",
        "0",
        "2",
        "6",
    ]
