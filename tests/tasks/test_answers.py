"""Spans: which tasks have them, and which tokens may spell one. And calibrated probabilities."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support import small_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import ONE_LINE, Prompting
from prisme_hf.inference.confidence import calibration_error, error_by_chance, fit_scaling
from prisme_hf.inference.decoding import Generation, Token
from prisme_hf.inference.texts import Thinking
from prisme_hf.tasks.answers import AnswerSpace
from prisme_hf.tasks.spans import answers_beside_spans, is_copied

PROMPT = "print (Zoë Sanchez), 7pm.\nCode 北京大学"


def sentencepiece_like():
    pieces = ["</s>", "▁", "a", "p", "r", "▁p", "▁pr", *(f"<0x{n:02X}>" for n in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, [("▁", "p"), ("▁p", "r")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@cache
def space_of(make):
    tokenizer = make()
    stops = (tokenizer.eos_token_id,)
    held = {"spans": True, "other_answers": (" yes",), "answer_pattern": ONE_LINE}
    return AnswerSpace(tokenizer, Prompting(False, stops, separator="\nAnswer:", **held))


def allowed_after(space, prompt):
    return space.for_prompt(space.prompting.encode_prompts(space.tokenizer, [prompt])[0])


@pytest.mark.parametrize("make", [small_tokenizer, sentencepiece_like])
def test_spans_of_whole_words_are_allowed_however_the_prompt_was_tokenised(make):
    space = space_of(make)
    allowed = allowed_after(space, PROMPT)

    def is_allowed(answer):
        (ids,) = space.prompting.encode_answers(space.tokenizer, [answer])
        return all(token in allowed[tuple(ids[:at])] for at, token in enumerate(ids))

    assert all(map(is_allowed, ["print", "Zoë Sanchez", "(Zoë Sanchez)", "7", "京大", "yes"]))
    assert not any(map(is_allowed, ["Zoë Jordan", "San", "chez", "pm.\nCode", "no", "Answer"]))


@pytest.mark.parametrize("make", [small_tokenizer, sentencepiece_like])
@given(
    prompt=st.text("ap é北1.(\n", min_size=1).filter(str.strip),
    rng=st.randoms(use_true_random=True),
)
def test_any_walk_through_the_allowed_tokens_ends_in_a_span(make, prompt, rng):
    space = space_of(make)
    allowed = allowed_after(space, prompt)
    ids = ()
    while (token := rng.choice(allowed[ids])) != space.tokenizer.eos_token_id:
        ids += (token,)
    answer = space.tokenizer.decode(ids).strip()
    assert answer == "yes" or ("\n" not in answer and is_copied(Example("", prompt, answer)))


@pytest.mark.parametrize(
    ("answer", "others"),
    [
        (lambda n: f"name{n}", ()),
        (lambda n: ("no", "yes")[n % 2] if n < 10 else f"name{n}", ("no", "yes")),
        (lambda n: f"other{n}" if n < 20 else f"name{n}", None),
        (lambda n: "9999" if n < 20 else f"name{n}", None),
        (lambda n: f"ame{n}", None),
    ],
    ids=["copied", "yes and no", "often free", "a computed number", "inside a word"],
)
def test_only_a_task_that_copies_its_answers_is_held_to_spans(answer, others):
    examples = [Example(str(n), f"It is name{n}, not so.", answer(n)) for n in range(100)]
    assert answers_beside_spans(examples) == others


def test_an_overconfident_models_probabilities_become_calibrated():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 4000)
    right = rng.random(4000) < special.expit(logits)
    claimed = special.expit(2 * logits + 2)
    scaling = fit_scaling(claimed[:1000], right[:1000])

    def scaled(probability):
        stop = Token(0, 0, np.log(probability))
        return Generation([1], Thinking(), 1, [0], scaling=scaling, tokens=[stop]).probability

    assert calibration_error(claimed[1000:], right[1000:]) > 0.1
    assert calibration_error(list(map(scaled, claimed[1000:])), right[1000:]) < 0.04
    assert calibration_error([0.95, 0.95, 0.2, 0.2], [True, False, False, False]) == pytest.approx(
        0.325
    )


@pytest.mark.parametrize("rows", [100, 2500])
def test_the_error_of_exact_probabilities_is_that_of_tossing_coins(rows):
    mean_distance = (2 / np.pi * 0.25 / rows) ** 0.5  # of a share of heads, from a half
    assert error_by_chance([0.5] * rows) == pytest.approx(mean_distance, rel=0.15)
    assert error_by_chance([0, 1] * rows) == 0
