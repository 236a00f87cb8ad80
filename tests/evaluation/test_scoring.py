from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROUTERS, randomised, small_tokenizer, some_ids, suite_items, tiny_lm
from torch.nn import functional as F

from prisme_hf.api.generate import answer
from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting
from prisme_hf.data.rows import TokenRows
from prisme_hf.evaluation.generation import cross_entropy, predict, predict_together
from prisme_hf.evaluation.oracles import TOLERANCE, best_try, consult_oracle
from prisme_hf.evaluation.prediction import summarise
from prisme_hf.inference.system import Dial, System
from prisme_hf.training.teacher_forcing import score_tokens

EXAMPLES = [Example.from_item(item) for item in suite_items()[:9]]


@pytest.fixture(scope="module")
def system():
    tokenizer = small_tokenizer()
    model = randomised(tiny_lm(vocab_size=len(tokenizer))).requires_grad_(False)
    model.editor.relevance.bias.fill_(50)  # open, as it is for the task's rows
    return System(model, tokenizer, Prompting(False, (0,), 3))


def test_batched_scoring_equals_plain_greedy_generation(system):
    dial, model = Dial("norm", 4), system.model
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    for example, prediction in zip(
        EXAMPLES, predict(system, EXAMPLES, [Dial("fixed", 1), dial])[dial], strict=True
    ):
        ids = prompt = system.tokenizer(example.prompt, return_tensors="pt").input_ids
        for _ in range(3):
            output = model(ids, **dial.keywords())
            ids = torch.cat([ids, output.logits[:, -1:].argmax(-1)], 1)
        assert prediction.text == system.tokenizer.decode(ids[0, -3:]) and prediction.cut_short
        assert prediction.actions == output.actions_taken[0, -3:].sum()
        target = torch.tensor([[*system.tokenizer(example.answer).input_ids, 0]])
        logits = model(torch.cat([prompt, target], 1), **dial.keywords()).logits[
            0, prompt.shape[1] - 1 : -1
        ]
        assert prediction.loss == pytest.approx(float(F.cross_entropy(logits, target[0])), rel=1e-3)
    assert model.generation_config.do_sample


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("opening", ["", "Code: x = 4; y = x; print y. Answer: 4. " * 4])
def test_editors_that_share_a_pass_each_get_their_own_answers(architecture, opening):
    tokenizer = small_tokenizer()
    lm = tiny_lm(architecture, vocab_size=len(tokenizer))
    stops = tuple(range(0, len(tokenizer), 4))  # so that answers end at different steps
    systems = [
        System(randomised(lm, tuned=["value"], editor=kind), tokenizer, Prompting(False, stops, 4))
        for kind in ("sparse", "recurrent")
    ]
    for system in systems:  # `answer` asks the gate, and `predict` holds it open
        system.editor.relevance.bias.data.fill_(99)
    examples = [replace(example, prompt=opening + example.prompt) for example in EXAMPLES[:4]]
    asked = [(s, dial) for s in systems for dial in (Dial("fixed", 0), Dial("value", 8))]
    together = predict_together(asked, examples, "")
    for (system, dial), predictions in zip(asked, together, strict=True):
        for example, prediction in zip(examples, predictions, strict=True):
            alone = answer(system, example.prompt, dial)
            assert (prediction.text, prediction.cut_short) == (alone.text, alone.cut_short)
            assert prediction.actions + (prediction.stop_actions or 0) == sum(alone.actions)
    assert len({tuple(p.text for p in predictions) for predictions in together}) > 1


def test_more_dials_cost_the_backbone_only_the_text_that_they_alone_write(system):
    def tokens_read(dials):
        counts = []

        def count(_module, _args, kwargs):
            counts.append(kwargs["input_ids"].numel())

        with system.backbone.model.register_forward_pre_hook(count, with_kwargs=True):
            predict(system, EXAMPLES, dials)
        return sum(counts)

    one = tokens_read([Dial("uniform", 0)])
    assert tokens_read([Dial(router, 0) for router in ROUTERS]) == one
    generated = len(EXAMPLES) * (system.prompting.max_new_tokens - 1)
    assert one < tokens_read([Dial("uniform", 0), Dial("uniform", 8)]) <= one + generated


def test_a_long_example_does_not_cut_its_neighbours_answer(system, monkeypatch):
    longest = int(system.prompting.encode(system.tokenizer, EXAMPLES).lengths.max())
    monkeypatch.setattr(system.backbone.config, "max_position_embeddings", longest)
    wordy = replace(system, prompting=replace(system.prompting, max_new_tokens=6))
    dial = Dial("uniform", 1)
    lengths = [prediction.tokens for prediction in predict(wordy, EXAMPLES, [dial])[dial]]
    prompts = wordy.prompting.encode(wordy.tokenizer, EXAMPLES).prompt_lengths
    assert lengths == (longest - prompts).clip(max=6).tolist() and len(set(lengths)) > 1


def test_cross_entropy_equals_the_models_own_loss(system):
    ids, dials = some_ids(41), [Dial("uniform", 0), Dial("value", 8)]
    measured = cross_entropy(system, TokenRows.windows(ids.numpy(), 20), dials)
    rows = torch.stack([ids[:21], ids[20:]])
    for dial in dials:
        expected = system.model(rows, labels=rows, **dial.keywords()).loss
        assert measured[dial]["cross_entropy"] == pytest.approx(float(expected), rel=1e-4)


def test_no_router_beats_an_oracle(system):
    for steps in (1, 2):
        oracle = consult_oracle(system, EXAMPLES[:1], steps)[Dial(f"oracle{steps}", steps)]
        routed = predict(
            system, EXAMPLES[:1], [Dial(router, steps) for router in ("uniform", "fixed", "random")]
        )
        assert oracle[0].loss < min(
            summarise(predictions)["loss"] for predictions in routed.values()
        )


@given(seed=st.integers(0, 2**16), spread=st.sampled_from([0.01, 1.0, 30.0]))
def test_an_oracle_finds_what_scoring_every_try_would(seed, spread):
    lm = tiny_lm(vocab_size=2000)
    torch.manual_seed(seed)
    width = lm.config.hidden_size
    tries = 30 * torch.randn(width) + spread * torch.randn(300, width)
    target = torch.randint(2000, (1,))
    losses, right = score_tokens(lm, tries, target.expand(len(tries)))
    with torch.no_grad():
        loss, is_right = best_try(lm, tries, target)
    assert loss == pytest.approx(float(losses.min()), abs=2 * TOLERANCE)
    assert is_right == right[losses.argmin()]
