"""The builders of the public tasks, on inputs written here."""

import json
import re
import subprocess
import sys
from collections import Counter
from importlib import import_module
from pathlib import Path
from random import Random

import pytest

ROOT = Path(__file__).parents[1]
THEORY = (
    "Ann is red. Ann is not cold. The owl is blue. Ann sees the owl. All red people are kind. "
    "If someone is kind and not cold then they are tall. "
    "If someone sees the owl and they are tall then they do not like the owl. "
    "Blue, kind things are loud. If Ann is blue then Ann is quick."
)


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: import_module(f"public_tasks.{name}")


def commit(repository, files):
    """Adds files to a git repository, which is made if need be. Returns the commit."""
    for name, text in files.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(text)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add files"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


def test_a_source_is_fetched_once_and_read_at_its_pinned_commit(module, tmp_path):
    upstream = tmp_path / "host/owner/data"
    pinned = module("sources").Repository("owner/data", commit(upstream, {"a.json": "[1]"}))
    commit(upstream, {"a.json": "[2]"})
    sources = module("sources").Sources(tmp_path / "clones", host=str(tmp_path / "host"))
    assert sources.json(pinned, "a.json") == [1]
    upstream.rename(tmp_path / "gone")
    assert sources.json(pinned, "a.json") == [1]
    with pytest.raises(module("sources").SourceError, match=r"b\.json"):
        sources.text(pinned, "b.json")


def test_a_failed_fetch_leaves_no_clone(module, tmp_path):
    sources = module("sources").Sources(tmp_path / "clones", host=str(tmp_path / "host"))
    with pytest.raises(module("sources").SourceError, match="owner/absent"):
        sources.text(module("sources").Repository("owner/absent", "1" * 40), "a.json")
    assert not list(sources.folder.iterdir())


@pytest.mark.parametrize(
    ("flags", "written"), [([], {"train", "dev"}), (["--test"], {"train", "dev", "test"})]
)
def test_the_script_writes_test_splits_only_when_asked(
    module, tmp_path, monkeypatch, flags, written
):
    problem = {"question": "Twice 2?", "answer": "2*2=<<2*2=4>>4"}
    files = {f"grade_school_math/data/{s}.jsonl": json.dumps(problem) for s in ("train", "test")}
    pinned = module("sources").Repository("owner/sums", commit(tmp_path / "owner+sums", files))
    monkeypatch.setattr(module("gsm8k"), "GSM8K", pinned)
    arguments = [tmp_path / "out", "--only", "gsm8k", "--sources", tmp_path, *flags]
    monkeypatch.setattr(sys, "argv", ["build_tasks.py", *map(str, arguments)])
    import_module("build_tasks").main()
    assert {path.stem for path in (tmp_path / "out/gsm8k").iterdir()} == written
    row = json.loads((tmp_path / "out/gsm8k/dev.jsonl").read_text())
    assert row == {"prompt": "Question: Twice 2?\nAnswer:", "answer": "2*2=4"}


def test_no_prompt_is_in_two_splits(module):
    splits = module("splits")
    rows = [splits.Row(prompt, "answer") for prompt in "aabcdefg"]
    for result in (
        splits.disjoint({"test": rows[:4], "dev": rows[2:6], "train": rows}, splits.permuted),
        splits.sample_splits(rows[:6], rows[3:], train_rows=3, scored_rows=2),
    ):
        assert sorted(row.prompt for split in result.values() for row in split) == list("abcdefg")


def test_an_equation_keeps_its_order_of_operations(module):
    assert module("equations").to_infix("/ - 9 1 + 2 -3") == "( 9 - 1 ) / ( 2 + -3 )"
    assert module("equations").to_infix("7") == "7"


def test_a_babi_question_sees_its_own_story_so_far(module):
    text = "1 Al left.\n2 Who left? \tAl\t1\n3 Jo came.\n4 Who met?\tboth\t1 3\n"
    text += "1 Cy sat.\n2 Who sat?\tCy\t1\n"
    assert [row[:3] for row in module("babi").question_rows(text)] == [
        ("Al left.\nWho left?\nAnswer:", "Al", 1),
        ("Al left. Jo came.\nWho met?\nAnswer:", "both", 2),
        ("Cy sat.\nWho sat?\nAnswer:", "Cy", 1),
    ]


@pytest.mark.parametrize(("other", "hops"), [("Q", 1), ("S", 3), ("Y", None)])
def test_hops_count_the_statements_between_two_agents(module, other, hops):
    statements = ["R is over S.", "P is over Q.", "X is over Y.", "R is under Q."]
    story = module("stepgame").Story(statements, f"Where is P from {other}?", "above")
    assert module("stepgame").count_hops(story) == hops


def test_running_the_assignments_gives_the_answer(module):
    for row in module("variables").draw_rows("seed", (1, 4, 8), each=10):
        statements, question, _ = row.prompt.split("\n")
        values = {}
        for statement in statements.removesuffix(".").split(". "):
            name, source = statement.replace("VAR ", "").split(" = ")
            values[name] = source if source.isdigit() else values[source]
        holders = [name for name, value in values.items() if value in question]
        assert row.answer.split() == holders
        assert len(values) > len(holders) == row.hops + 1


def test_only_the_right_kind_is_reached_from_the_person(module):
    prosqa = module("prosqa")
    words = prosqa.Words([f"Name{n}" for n in range(25)], [f"kind{n}" for n in range(25)])
    rows = prosqa.draw_rows("seed", {2: 6, 3: 6}, words, rows_per_graph=2)
    assert Counter(row.hops for row in rows) == {2: 6, 3: 6}
    for row in rows:
        edges = re.findall(r"(\w+) is a (\w+)\.", row.prompt)
        person, *options = re.search(r"Is (\w+) a (\w+) or (\w+)\?", row.prompt).groups()
        distances = {person: 0}
        for hops in range(1, 25):
            distances = {kind: hops for member, kind in edges if member in distances} | distances
        reached = {kind: distances[kind] for kind in options if kind in distances}
        assert reached == {row.answer: row.hops}


def test_the_reasoner_finds_each_claim_at_its_depth(module):
    rules = module("rules")
    assert rules.proof_depths(rules.parse_theory(THEORY)) == {
        ("ann", "red", True): 0,
        ("ann", "cold", False): 0,
        ("the owl", "blue", True): 0,
        ("ann", "sees the owl", True): 0,
        ("ann", "kind", True): 1,
        ("ann", "tall", True): 2,
        ("ann", "likes the owl", False): 3,
    }


def test_questions_pair_a_claim_that_follows_with_one_that_does_not(module):
    pairs = module("rule_questions").draw_pairs(module("rules").parse_theory(THEORY), Random(0))
    assert [pairs[depth].provable.predicate for depth in (1, 2)] == ["kind", "tall"]
    assert {pairs[depth].unprovable.predicate for depth in (1, 2)} == {"loud", "quick"}
    yes, no = pairs[2].rows("Text.")
    assert yes[:3] == ("Text.\nDoes this follow? Ann is tall.\nAnswer:", "yes", 2)
    assert (no.answer, no.hops) == ("no", 2)


def test_evidence_follows_a_title_to_the_article_with_the_answer(module):
    corpus = {
        "grey tide": "Grey Tide: A film directed by Ada Voss.",
        "ada voss (director)": "Ada Voss (director): She was born in Lund.",
        "lund": "Lund: A town.",
    }
    find_evidence = module("twowiki_evidence").find_evidence
    evidence = find_evidence("Where was the director of Grey Tide born?", "Lund", corpus)
    assert evidence.paragraphs == list(corpus.values())[:2]
    assert find_evidence("Is Grey Tide older than Red Sky?", "yes", corpus) is None


def test_the_page_lists_every_task(module):
    page = (ROOT / "docs/tasks.md").read_text()
    assert [task for task in module("catalogue").BUILDERS if f"`{task}`" not in page] == []
