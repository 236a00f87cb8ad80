"""That a fact in new wording keeps its marks, and the asides that teach it."""

import re
from functools import cache
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EDITOR, tiny_lm

from prisme_hf import PrismeForCausalLM, fit
from prisme_hf.data.burying import Haystack
from prisme_hf.data.generated_negatives import packaged_lines
from prisme_hf.data.rows import TokenRows
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.fitting.defaults import default_sections
from prisme_hf.inference.loading import load_model
from prisme_hf.tasks.sources import read_examples
from prisme_hf.training.loop import TrainingContext, train
from prisme_hf.training.marking import MarksObjective
from prisme_hf.training.marks_losses import TokenObjective
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

NAMES = ["Ann", "Bob", "Cy", "Di"]
COLOURS = ["mauve", "teal", "ochre", "cyan"]
PROSE = " ".join(packaged_lines("prose.txt"))
WORDS = sorted(set(re.findall(r"\b[a-z]+\b", PROSE)))


def wordings(count, seed):
    """Each has a name and a colour, among words of its own."""
    rng = Random(seed)
    return ["{} {{}} {} {} {} {{}} {}.".format(*rng.sample(WORDS, 5)) for _ in range(count)]


def stories(count, forms, seed=0):
    rng, rows = Random(seed), []
    for _ in range(count):
        facts = [(name, rng.choice(COLOURS)) for name in rng.sample(NAMES, len(NAMES))]
        story = " ".join(rng.choice(forms).format(*fact) for fact in facts)
        name, colour = rng.choice(facts)
        rows.append({"prompt": f"Facts: {story} What of {name}?", "answer": f" {colour}"})
    return rows


@cache
def whole_words():
    """A tokenizer with a token for each word."""
    texts = [PROSE, *(row["prompt"] for row in stories(20, wordings(20, 0)))]
    return train_tokenizer(3 * texts, 3000)


def encoded(rows):
    def ids(text):
        return whole_words().encode(text, add_special_tokens=False)

    return TokenRows.from_pairs([(ids(row["prompt"]), ids(row["answer"])) for row in rows])


def marked_shares(rewords, folder):
    """Of the names and colours in new wordings, and of the prose between them."""
    tokenizer = whole_words()
    rows = encoded(stories(400, wordings(20, seed=0)))
    lm = tiny_lm(vocab_size=len(tokenizer))
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR | {"code_size": 32})
    model.editor.expect_prose()
    recipe = Recipe(steps=100, batch_size=8, learning_rate=0.02, warmup_steps=5)
    haystack = Haystack(tokenizer, rows, rewords)
    states = [StateStore(lm, rows[:50], folder, 0, 4)]
    stream = Stream(TrainingRows(rows), recipe, [1], 1)
    marks = TokenObjective(model, stream, states, None, haystack)
    train(marks, recipe, TrainingContext(folder, "marks"))

    new = encoded(stories(20, wordings(20, seed=1)))
    long, masks = haystack.bury(new, np.arange(len(new)), 500, is_varied=False)
    needed = tokenizer.encode(" " + " ".join(NAMES + COLOURS), add_special_tokens=False)
    facts, prose = [], []
    for row, is_prose in enumerate(masks):
        last = torch.tensor([len(is_prose) - 1])
        memory = marks.memory(None, long.batch(np.array([row])))
        distance, salience = model.editor.marks.select(memory, last * 0, last)
        counts = np.isin(np.arange(len(is_prose)), last - distance[salience > 0.5])
        facts += counts[np.isin(long.pair(row)[0], needed)].tolist()
        prose += counts[is_prose].tolist()
    return np.mean(facts), np.mean(prose)


def test_facts_in_new_wording_keep_their_marks_and_prose_does_not(tmp_path):
    facts, prose = marked_shares(True, tmp_path / "with")
    without_asides, _ = marked_shares(False, tmp_path / "without")
    assert facts > 0.95 and prose < 0.2 and without_asides < 0.8


@given(st.integers(0, 999), st.floats(0.2, 0.45))
def test_asides_leave_a_rows_words_whole_and_add_none_that_the_answer_turns_on(seed, rate):
    rows = encoded(stories(30, ["{} has a Zyzzogeton that is {}."], seed))
    haystack = Haystack(whole_words(), rows, rewords=True)
    buried, masks = haystack.bury(rows[:8], seed + np.arange(8), 1, aside_rate=rate)
    added = 0
    for row, is_prose in enumerate(masks):
        (plain, answer), (prompt, kept) = rows.pair(row), buried.pair(row)
        own = np.array(prompt)[~is_prose]
        remaining = iter(own)
        assert kept == answer and all(token in remaining for token in plain)
        before, after = map(whole_words().decode, (plain, own))
        telling = "|".join([*NAMES, *COLOURS, " Zyzzogeton", r"\."])
        assert re.findall(telling, after) == re.findall(telling, before)
        assert after.startswith("Facts:") and after.endswith(before[before.rindex(" What") :])
        added += len(own) - len(plain)
    assert added


@pytest.mark.parametrize(
    ("forms", "misled_in", "keeps"),
    [(2, None, True), (2, "prose", False), (2, "plain rows", False), (40, "prose", True)],
)
def test_a_fit_of_templates_keeps_asides_unless_they_mislead_it(
    forms, misled_in, keeps, tmp_path, monkeypatch
):
    def scores(objective, rows, *_, **__):
        has_prose = rows.lengths.min() > objective.validation.rows.lengths.min()
        is_at_risk = misled_in == ("prose" if has_prose else "plain rows")
        return 0.8 if is_at_risk and objective.editor.marks.keeps_asides else 0.9, 0.5

    monkeypatch.setattr(MarksObjective, "marks_scores", scores)
    tiny_lm(vocab_size=len(whole_words())).save_pretrained(tmp_path / "base")
    whole_words().save_pretrained(tmp_path / "base")
    rows = stories(200, wordings(forms, seed=0))
    fit(tmp_path / "base", rows, tmp_path / "fit", steps=2, batch_size=8, **EDITOR)
    assert load_model(tmp_path / "fit").editor.marks.keeps_asides == keeps


def test_ever_new_names_and_numbers_are_not_free_wording():
    rows = [{"prompt": f"V{'aeiou'[n % 5] * n} is {n}. " * 4, "answer": "no"} for n in range(200)]
    recipe = default_sections(600, 32, True, read_examples(rows))["adapter_training"]
    assert recipe["buries"] and not recipe["rewords"]
