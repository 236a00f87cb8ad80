"""Whatever shares its batch, an answer has the tokens that stock `generate` gives it alone."""

import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randomised, small_tokenizer, some_ids, tiny_lm

from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting
from prisme_hf.model import fast
from prisme_hf.scoring.decoding import Generation, Sampling
from prisme_hf.scoring.engine import Batch
from prisme_hf.scoring.generation import predict
from prisme_hf.scoring.system import NO_DIAL, Dial, System, generate_greedily
from prisme_hf.scoring.texts import Texts, Thinking
from prisme_hf.tools.answer import answer

OPENING = some_ids(34, seed=9).tolist()
LABELS = (" red", " red fox", " blue", " 7")


@cache
def models_on(architecture):
    lm = tiny_lm(architecture)
    return [randomised(lm, tuned=["value"], editor=kind) for kind in ("sparse", "recurrent")]


requests = st.tuples(
    st.integers(0, 1),  # the editor
    st.sampled_from([Dial("uniform", 0), Dial("random", 2), Dial("value", 8)]),
    st.integers(1, 9),  # the prompt's own tokens
    st.integers(1, 6),  # the answer's
)
waves = st.tuples(st.lists(requests, min_size=1, max_size=3), st.booleans(), st.integers(0, 3))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@settings(max_examples=6)
@given(arrivals=st.lists(waves, min_size=2, max_size=3))
def test_answers_that_join_and_leave_get_their_own_tokens(architecture, arrivals):
    models = models_on(architecture)
    asked = {}
    batch = None
    for wave, has_opening, pause in arrivals:
        generations = []
        for number, dial, length, limit in wave:
            prompt = OPENING * has_opening + some_ids(length, seed=length).tolist()
            thinking = Thinking(models[number].editor, *dial) if dial.budget else Thinking()
            generations.append(Generation(prompt, thinking, limit, ()))
            asked[generations[-1]] = models[number], dial
        new = Batch(models[0].backbone, generations)
        if batch:
            batch.join(new)
        batch = batch or new
        for _ in range(pause):
            batch.advance()
    batch.finish()
    for generation, (model, dial) in asked.items():
        prompt = torch.tensor([generation.prompt_ids])
        ids, actions = generate_greedily(model, prompt, dial, (), max_new_tokens=generation.limit)
        assert generation.ids == ids[0].tolist()
        assert [token.actions for token in generation.tokens] == actions[0].tolist()


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_batch_that_never_empties_holds_only_what_is_running(architecture):
    model, other = models_on(architecture)
    batch = Batch(model.backbone, [Generation(OPENING, Thinking(other.editor, "fixed", 1), 3, ())])
    for number in range(1, 12):
        prompt = [number, 5]
        new = Generation(prompt, Thinking(model.editor, "fixed", 1), 4, ())
        batch.join(Batch(model.backbone, [new]))
        batch.advance()
    assert batch.texts.mask.shape == (3, 5)
    assert max(layer.keys.shape[2] for layer in batch.texts.cache.layers) == 5
    ((rows, cache),) = batch.texts._remembered.values()
    assert len(rows) == 3 and cache.get_seq_length() == 5


@pytest.mark.parametrize("prompts", [[[*OPENING, 4], [*OPENING, 7, 8, 9]], [[4], [7, 8]]])
def test_a_prompts_logprobs_are_the_models_own(prompts):
    model = models_on("llama")[0]
    thinking = Thinking(model.editor, "uniform", 3)
    generations = [Generation(ids, thinking, 0, (), measures_prompt=True) for ids in prompts]
    Batch(model.backbone, generations)
    for ids, generation in zip(map(torch.tensor, prompts), generations, strict=True):
        logits = model(ids[None], router="uniform", budget=3).logits[0, :-1]
        expected = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].tolist()
        assert [t.logprob for t in generation.prompt_tokens] == pytest.approx(expected, abs=1e-3)
        assert not generation.tokens


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 0.7, [0, 2 / 3, 1 / 3]),
        (1, 0, [0, 1, 0]),
        (1e-320, 1, [0, 1, 0]),
    ],
)
def test_sampling_draws_from_the_stated_distribution(temperature, top_p, shares):
    sampling = Sampling(temperature, top_p, draws=random.Random(0))
    drawn = Counter(sampling.pick(torch.tensor([0.1, 0.6, 0.3]).log()) for _ in range(1000))
    assert [drawn[token] / 1000 for token in range(3)] == pytest.approx(shares, abs=0.04)


def test_penalties_and_biases_follow_openais_formula():
    sampling = Sampling(frequency_penalty=0.5, presence_penalty=1, logit_bias={0: 3, 2: -1})
    assert sampling.adjusted(torch.zeros(4), [1, 1, 2]).tolist() == [3, -2, -2.5, 0]


@pytest.fixture(scope="module")
def labeller():
    tokenizer = small_tokenizer()
    model = randomised(tiny_lm(vocab_size=len(tokenizer)))
    return System(model, tokenizer, Prompting(False, (0,), 9, labels=LABELS))


def test_labels_are_the_only_answers_and_their_probabilities_sum_to_one(labeller):
    frozen = replace(labeller, model=labeller.backbone)
    generations = [
        replace(frozen.ask([5, 6], NO_DIAL), sampling=Sampling(50, draws=random.Random(seed)))
        for seed in range(40)
    ]
    Batch(frozen.backbone, generations).finish()
    chances = {frozen.text_of(each.written): each.probability for each in generations}
    assert chances.keys() == set(LABELS)
    assert math.fsum(chances.values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("is_open", [True, False])
def test_labels_hold_where_the_gate_is_open_and_for_the_frozen_rival(
    labeller, monkeypatch, is_open
):
    monkeypatch.setattr("prisme_hf.scoring.texts.SHUT_BELOW", -math.inf if is_open else math.inf)
    dials = [Dial("uniform", 2), Dial("uniform", 0)]
    example = Example("", "Code: x = 4.", " red")
    (thought,), (frozen,) = predict(labeller, [example], dials).values()
    asked = answer(labeller, example.prompt, dials[0])
    assert (asked.text, asked.probability) == (thought.text, pytest.approx(thought.probability))
    assert (asked.text in LABELS) == (asked.probability is not None) == is_open
    assert (answer(labeller, example.prompt, dials[1]).text in LABELS) == is_open
    assert frozen.text in LABELS and 0 < frozen.probability <= 1


def test_the_fast_path_takes_the_backbones_steps_and_keeps_the_answer(labeller, monkeypatch):
    """Compiling is left to the model's own tests."""
    system = replace(labeller, prompting=Prompting(False, (0,), 4))
    dial = Dial("uniform", 2)
    expected = answer(system, "Code: x = 4.", dial)
    monkeypatch.setattr(fast, "_decoder_step", step := Mock(wraps=fast._decoder_step))
    monkeypatch.setattr(fast.Compiled, "failure", "not compiled")
    assert answer(system.on_fast_path(), "Code: x = 4.", dial) == expected
    assert step.call_count == 3


def test_a_recurrent_state_is_never_joined():
    lm = tiny_lm("lfm2", intermediate_size=48, num_key_value_heads=2, full_attn_idxs=[1])
    assert not Texts(lm).can_join
    generations = [Generation([3, 4, 5][:n], Thinking(), 2 * n, ()) for n in (2, 3)]
    Batch(lm, generations).finish()
    for each in generations:
        prompt = torch.tensor([each.prompt_ids])
        ids, _ = generate_greedily(lm, prompt, NO_DIAL, (), max_new_tokens=each.limit)
        assert each.ids == ids[0].tolist()
