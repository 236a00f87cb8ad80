"""That the marks learn to follow chains, also through prose; and the drills and the haystack."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EDITOR, chain_stories, save_base, small_tokenizer, tiny_lm

import prisme_hf
from prisme_hf import PrismeForCausalLM
from prisme_hf.api import generate
from prisme_hf.data.burying import Haystack
from prisme_hf.data.drills import KINDS, reached, write_drills
from prisme_hf.data.prompting import Prompting
from prisme_hf.data.rows import TokenRows
from prisme_hf.data.stories import are_copied, are_stories
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.fitting.defaults import default_sections
from prisme_hf.inference.loading import load_model
from prisme_hf.inference.system import Dial, System
from prisme_hf.storage import read_json
from prisme_hf.tasks.sources import read_examples
from prisme_hf.training import stage_b
from prisme_hf.training.editing import GlanceObjective
from prisme_hf.training.loop import TrainingContext, train
from prisme_hf.training.marks_losses import TokenObjective
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows


def encoded(tokenizer, stories):
    pairs = [(tokenizer.encode(s["prompt"]), tokenizer.encode(s["answer"])) for s in stories]
    return TokenRows.from_pairs(pairs)


def test_trained_marks_follow_a_chain_at_budget_4_and_not_at_budget_1(tmp_path):
    """Three links are two hops between statements. One action and its read-out cover just one."""
    stories = chain_stories(200, 0, links=[3]) + chain_stories(4000, 1, links=[1, 2, 3])
    tokenizer = train_tokenizer([story["prompt"] for story in stories], 280)
    rows = encoded(tokenizer, stories)
    lm = tiny_lm(vocab_size=len(tokenizer))
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR | {"mark_size": 24, "code_size": 32})
    sample, unseen = (StateStore(lm, part, tmp_path, 0, 4) for part in (rows[:50], rows[:200]))
    recipe = Recipe(steps=300, batch_size=24, learning_rate=0.01, warmup_steps=20)
    stream = Stream(TrainingRows(rows[200:]), recipe, [3], seed=1)
    marks = TokenObjective(model, stream, [sample], unseen)
    train(marks, recipe, TrainingContext(tmp_path, "marks"))
    one, four = (marks.scores(with_states=False, budget=budget)[0] for budget in (1, 4))
    assert one < 0.6 and four > 0.7

    # The evidence of a right answer starts at the name that is asked about, and ends at the answer.
    model.editor.trust.data.copy_(torch.tensor([0, 0, 1, 0]))
    system = System(model, tokenizer, Prompting(False, (0,), 1))
    found = []
    for story in chain_stories(30, seed=2):
        result = generate.answer(system, story["prompt"], Dial("uniform", 4), evidence=True)
        chain = [sentence.text for sentence in result.evidence.sentences] or [""]
        found.append(story["prompt"][-2] in chain[0] and chain[-1].endswith(f"{story['answer']}."))
    assert np.mean(found) > 0.6


def test_salience_learns_to_leave_out_prose_and_to_keep_the_facts(tmp_path):
    tokenizer = small_tokenizer()
    rows = encoded(tokenizer, chain_stories(400, seed=0))
    lm = tiny_lm(vocab_size=len(tokenizer))
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR)
    recipe = Recipe(steps=100, batch_size=8, learning_rate=0.02, warmup_steps=5)
    haystack = Haystack(tokenizer, rows)
    states = [StateStore(lm, rows[:50], tmp_path, 0, 4)]
    marks = TokenObjective(
        model, Stream(TrainingRows(rows[1:]), recipe, [1], 1), states, None, haystack
    )
    train(marks, recipe, TrainingContext(tmp_path, "marks"))

    long, (is_prose,) = haystack.bury(rows[:1], np.array([0]), 2000, is_varied=False)
    last = torch.tensor([len(is_prose) - 1])
    memory = marks.memory(None, long.batch(np.arange(1)))
    distance, salience = model.editor.marks.select(memory, last * 0, last)
    marked = set((last - distance[salience > 0]).tolist())
    assert marked >= set(np.flatnonzero(~is_prose)) and len(marked) < 0.2 * len(is_prose)


@given(st.integers(0, 999), st.integers(1, 200))
def test_burying_keeps_a_rows_tokens_its_opening_and_its_question(seed, tokens):
    tokenizer = small_tokenizer()
    rows = encoded(tokenizer, chain_stories(20, seed))
    buried, masks = Haystack(tokenizer, rows).bury(rows[:3], seed + np.arange(3), tokens)
    for row, is_prose in enumerate(masks):
        prompt, answer = buried.pair(row)
        assert (np.array(prompt)[~is_prose].tolist(), answer) == rows.pair(row)
        assert is_prose.sum() >= tokens
        text, plain = tokenizer.decode(prompt), tokenizer.decode(rows.pair(row)[0])
        assert text.startswith("Facts:") and text.endswith(plain[-3:])


@given(st.sampled_from(KINDS), st.integers(1, 4), st.integers(0, 9999))
def test_a_drills_answer_follows_from_its_statements_and_no_other_does(kind, hops, seed):
    drill = kind([f"n{n}" for n in range(16)], hops, random.Random(seed))
    known = {drill.start}
    for _ in drill.statements:
        known |= {last for *conditions, last in drill.statements if known >= set(conditions)}
    ends = known - {statement[0] for statement in drill.statements}
    assert (known & set(drill.options) if drill.options else ends) == {drill.answer}


def test_a_drills_wrong_option_is_often_linked_to_its_start_but_for_direction():
    linked = 0
    for seed in range(100):
        drill = reached([f"n{n}" for n in range(16)], 2, random.Random(seed))
        near = {drill.start}
        for _ in drill.statements:
            near |= {name for link in drill.statements if near & set(link) for name in link}
        linked += near >= set(drill.options)
    assert linked > 40


def test_the_number_of_links_into_a_drills_option_does_not_give_it_away():
    leads = []
    for seed in range(500):
        drill = reached([f"n{n}" for n in range(16)], 3, random.Random(seed))
        right, wrong = ([end for _, end in drill.statements].count(name) for name in drill.options)
        leads.append(np.sign(right - wrong))
    assert abs(np.mean(leads)) < 0.1 < np.mean(np.abs(leads))


def test_no_name_joins_a_drills_statements_however_common_it_is():
    others = "CDEFGHIJKLMNOPQRSTUV"
    rows = [
        {"prompt": f"Facts is a {'B ' * 9 * (n % 2)} {name}", "answer": "x"}
        for n, name in enumerate(others)
    ]
    tokenizer = small_tokenizer()
    drills = write_drills(read_examples(rows), tokenizer, 300, 0)
    answers = {tokenizer.decode(answer).strip() for answer in drills.answers()}
    assert "B" in answers and not answers & {"Facts", "is", "a"}


@pytest.mark.parametrize("prompt", ["a. b. c. d?", "? ! . ;", " ".join("ABCDEFGHIJKLMNOPQ")])
def test_drills_can_be_written_from_very_few_words(prompt):
    tokenizer = small_tokenizer()
    drills = write_drills(read_examples([{"prompt": prompt, "answer": "x"}]), tokenizer, 30, 0)
    for ids, wanted in map(drills.pair, range(30)):
        assert tokenizer.decode(wanted).strip() in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("prompt", "answer", "is_story"),
    [
        ("Al is in. Bo is out.\nWho is in?\nAnswer:", "Al", True),
        ("甲在家。乙不在。丙不在。谁在家\uff1f", "甲", True),
        ("Al is in. Bo is in. Cy is in.\nWho is?\nAnswer:", "Al, Bo, Cy", True),
        ("Al has 2. Bo has 3.\nHow many?\nEquation:", "2 + 3", False),
        ("Message: My card is late.\nIntent:", "delivery", False),
        ("Al is in. Bo is out.\nWho is in?\nAnswer:", "The first sentence says so. " * 3, False),
    ],
)
def test_which_rows_are_stories(prompt, answer, is_story):
    assert are_stories(read_examples([{"prompt": prompt, "answer": answer}])) == is_story


@pytest.mark.parametrize(
    ("answer", "is_copied"), [("Al", True), ("Bo, Al.", True), ("no", False), ("A", False)]
)
def test_an_answer_is_copied_only_if_its_whole_words_are(answer, is_copied):
    rows = read_examples([{"prompt": "Al is not Bo.", "answer": answer}])
    assert are_copied(rows) == is_copied


@pytest.mark.parametrize(
    ("prompt", "answer", "is_sum"),
    [
        ("17 + 5?", "22", True),
        ("17 or 5?", "17", False),
        ("Twice 3?", "6", False),
        ("1, 2?", "no", False),
    ],
)
def test_short_rows_come_first_where_answers_may_be_sums(prompt, answer, is_sum):
    sections = default_sections(
        600, 32, True, read_examples([{"prompt": prompt, "answer": answer}])
    )
    assert (sections["adapter_training"]["short_first"] > 0) == is_sum


@pytest.mark.parametrize(("places", "has_head"), [(["Rome", "Oslo"], False), (["in", "out"], True)])
def test_the_marks_point_at_labels_that_stand_in_the_prompts(tmp_path, places, has_head):
    rows = [{"prompt": f"{n} Rome Oslo?", "answer": places[n % 2]} for n in range(40)]
    out = tmp_path / "fit"
    prisme_hf.fit(save_base(tmp_path / "base"), rows, out, steps=2, **EDITOR)
    editor = load_model(str(out / "adapter")).editor
    assert editor.probe and bool(editor.marks.classify) == has_head


@pytest.mark.parametrize("needs_no_help", [True, False])
def test_a_fit_on_many_stories_spends_on_states_and_the_glance_only_if_the_marks_need_help(
    monkeypatch, tmp_path, needs_no_help
):
    monkeypatch.setattr(stage_b, "_MANY_TOKENS", 500)
    monkeypatch.setattr(stage_b, "_SAMPLE_TOKENS", 200)
    monkeypatch.setattr(stage_b, "_TRIAL_STEPS", 2)
    monkeypatch.setattr(TokenObjective, "needs_no_help", lambda *_: needs_no_help)
    monkeypatch.setattr(TokenObjective, "validate", lambda _: (0.875, 1.0))
    to_beat = []
    monkeypatch.setattr(GlanceObjective, "is_finished", lambda own, _: to_beat.append(own.to_beat))
    stored, start = [], StateStore.__init__
    monkeypatch.setattr(
        StateStore,
        "__init__",
        lambda self, lm, rows, *rest: (stored.append(rows), start(self, lm, rows, *rest))[1],
    )
    base, out = save_base(tmp_path / "base"), tmp_path / "fit"
    prisme_hf.fit(base, chain_stories(60, seed=0), out, steps=2, batch_size=24, **EDITOR)
    assert any(len(rows) == 48 for rows in stored) != needs_no_help
    stages = read_json(out / "seed-1/prisme/training.json")["stages"]
    assert stages["drills"]["steps"] == 4 and stages["discarded-marks"]["steps"] == 2
    assert stages["marks"]["complete"] and stages["marks"]["steps"] > 2
    assert set(to_beat) == {0.875}


def test_a_resumed_fit_still_counts_the_marks_that_it_discarded(monkeypatch, tmp_path):
    monkeypatch.setattr(stage_b, "_TRIAL_STEPS", 2)
    arguments = (save_base(tmp_path / "base"), chain_stories(60, seed=0), tmp_path / "fit")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stage_b, "_train_helpers", lambda *_: 1 / 0)
        prisme_hf.fit(*arguments, steps=2, batch_size=24, **EDITOR)
    prisme_hf.fit(*arguments, steps=2, batch_size=24, **EDITOR)
    stages = read_json(tmp_path / "fit/training.json")["stages"]
    assert stages["discarded-marks"]["steps"] == 2 < stages["marks"]["steps"]


@pytest.mark.parametrize(
    ("answer", "facts", "has_drills", "fewest"),
    [("Rome", 3, True, 2), ("south", 3, False, 2), ("south", 12, True, 3)],
)
def test_short_stories_get_few_actions_and_drills_only_if_their_answers_are_copied(
    answer, facts, has_drills, fewest
):
    prompt = "Ann is in Rome. " * facts + "Where is Ann?"
    sections = default_sections(
        600, 32, True, read_examples([{"prompt": prompt, "answer": answer}])
    )
    assert min(sections["editor"]["training_budgets"]) == fewest
    recipe = sections["adapter_training"]
    assert recipe["buries"] and bool(recipe["drill_steps"]) == has_drills
