"""The editor classifies as well as its probe, whatever the labels are called and however many."""

import random

import pytest
from support import EDITOR, small_tokenizer, tiny_lm

import prisme_hf

WORDS = [f" w{number}x" for number in range(200)]
QUICK = {"steps": 2, **EDITOR}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Each of `WORDS` is one token."""
    folder = tmp_path_factory.mktemp("words")
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(folder)
    tiny_lm(vocab_size=len(tokenizer), eos_token_id=0).save_pretrained(folder)
    return folder


def rows_of(labels, each, seed=0, first=0):
    """Each label has two words of its own."""
    rng = random.Random(seed)
    own = {label: WORDS[2 * (first + n) :][:2] * 4 for n, label in enumerate(labels)}
    return [
        {
            "text": "a" + "".join(rng.sample(own[label] + rng.sample(WORDS[-20:], 2), 10)),
            "label": label,
        }
        for label in labels * each
    ]


def share_right(folder, rows):
    answered = prisme_hf.predict(folder, rows)
    return sum(row["prediction"] == row["label"] for row in answered) / len(rows)


def test_names_and_their_number_do_not_decide_the_score(base, tmp_path):
    labels = [f"Home > Kitchen > Small appliances > {name}" for name in ("tea", "jam")]
    labels += ["very " * count + "good" for count in range(4)]
    labels += [word.strip() for word in WORDS[100:140]]  # more first tokens than h has dimensions
    unseen = rows_of(labels, 2, seed=1)
    result = prisme_hf.fit(base, rows_of(labels, 10), tmp_path, eval_data=unseen, **QUICK)
    scores = {row["system"]: row["exact_match"] for row in result.rows}
    assert scores["prisme"] >= scores["linear-probe"] - 0.05 >= 0.85
    assert share_right(tmp_path, rows_of(labels[:6], 5, seed=2)) >= 0.9


def test_further_training_on_other_labels_keeps_the_earlier_ones(base, tmp_path):
    old, new = ["cancel it", "refund", "cancel all"], ["hi", "bye"]
    prisme_hf.fit(base, rows_of(old, 20), tmp_path / "first", **QUICK)
    options = {"steps": 30, "batch_size": 4, "learning_rate": 0.02, "init_from": tmp_path / "first"}
    prisme_hf.fit(base, rows_of(new, 30, first=3), tmp_path / "second", **options)
    assert share_right(tmp_path / "second", rows_of(old + new, 6, seed=1)) >= 0.9
