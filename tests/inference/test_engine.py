"""Whatever shares its batch, an answer has the tokens that stock `generate` gives it alone."""

import copy
import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import support
import torch
from architectures import ARCHITECTURES, WRAPPERS, build
from hypothesis import given, settings
from hypothesis import strategies as st
from support import randomised, small_tokenizer, some_ids, tiny_lm
from torch.nn import functional as F

from prisme_hf import PrismeForCausalLM
from prisme_hf.api.generate import answer
from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting
from prisme_hf.evaluation.generation import predict
from prisme_hf.inference.decoding import Generation, Sampling, Token
from prisme_hf.inference.engine import Batch
from prisme_hf.inference.loading import load_system
from prisme_hf.inference.prefixes import BLOCK_TOKENS, PrefixCache
from prisme_hf.inference.references import score_references
from prisme_hf.inference.system import NO_DIAL, Dial, System, generate_greedily
from prisme_hf.inference.texts import Texts, Thinking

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
    batch = Batch(models[0].backbone)
    prefixes = PrefixCache()
    for wave, has_opening, pause in arrivals:
        generations = []
        for number, dial, length, limit in wave:
            prompt = OPENING * has_opening + some_ids(length, seed=length).tolist()
            thinking = Thinking(models[number].editor, *dial) if dial.budget else Thinking()
            generations.append(Generation(prompt, thinking, limit, ()))
            asked[generations[-1]] = models[number], dial
        batch.join(Batch(models[0].backbone, generations, prefixes))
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
    (texts,) = (group.texts for group in batch.groups)
    assert texts.mask.shape == (3, 5)
    assert max(layer.keys.shape[2] for layer in texts.cache.layers) == 5
    ((rows, cache),) = texts._remembered.values()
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


@pytest.mark.parametrize("bias", [50, -50], ids=["open", "shut"])
def test_the_gate_judges_only_what_is_not_known_to_be_the_task(labeller, bias):
    dial = Dial("uniform", 2)
    example = Example("", "Code: x = 4.", " red")
    ((expected,),) = predict(labeller, [example], [dial]).values()
    system = replace(labeller, model=copy.deepcopy(labeller.model))
    system.editor.relevance.bias.data.fill_(bias)
    (thought,), (frozen,) = predict(system, [example], [dial, Dial("uniform", 0)]).values()
    assert thought == replace(expected, probability=pytest.approx(expected.probability))
    assert thought.actions == 2 * thought.tokens
    assert frozen.text in LABELS and frozen.probability != thought.probability
    asked = answer(system, example.prompt, dial)
    assert (asked.text, asked.probability) == (thought.text, pytest.approx(thought.probability))
    conversing = replace(system, prompting=replace(system.prompting, script=True))
    asked = answer(conversing, example.prompt, dial)
    assert (asked.text in LABELS) == any(asked.actions) == (bias > 0)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40}
LONG_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
CHANGED = {
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40},
    "llama4_text": {"attention_chunk_size": 8},
    "gemma3_text": {"sliding_window": 8},
    "gemma4_text": {"sliding_window": 8},
    # It counts positions by column, so padding would move them.
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.2},
}


@pytest.mark.parametrize(
    "name", sorted({*support.ARCHITECTURES, *ARCHITECTURES, *WRAPPERS, "bart"})
)
@torch.no_grad()
def test_mixed_lengths_and_shared_openings_change_nothing(name):
    """Phi-3's texts lie below LongRoPE's threshold, cross it, and start above it."""
    changes = support.ARCHITECTURES.get(name, {}) | ARCHITECTURES.get(name, {})
    lm = build(name, **changes | CHANGED.get(name, {}))
    model = PrismeForCausalLM.from_backbone(lm, **support.EDITOR)
    model.editor.glance.write.weight.normal_()
    dial = Dial("uniform", 1)
    prompts = [OPENING + some_ids(count, seed=count).tolist() for count in (1, 5, 12, 17)]
    prompts += [[7, 8, 9]]
    prefixes = PrefixCache()

    def begun(prompts):
        own = [Generation(p, Thinking(model.editor, *dial), 4, (), top_logprobs=0) for p in prompts]
        return own, Batch(lm, own, prefixes)

    late, batch = begun([prompts[2]])
    batch.advance()
    generations, new = begun(prompts)
    references = [[3, 4, 5, 6][: 4 - number % 2 * (number > 1)] for number in range(len(prompts))]
    ((losses, _),) = score_references(new, [generations], references)
    batch.join(new)
    batch.finish()
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"eos_token_id": None, "forced_eos_token_id": None, **dial.keywords()}
    by_prompt = losses.split(list(map(len, references)))
    for each, reference, own in zip(generations, references, by_prompt, strict=True):
        ids = torch.tensor([each.prompt_ids])
        alone = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        best = torch.cat(alone.logits).log_softmax(-1).max(-1)
        assert each.ids == best.indices.tolist()
        assert [t.logprob for t in each.tokens] == pytest.approx(best.values.tolist(), abs=2e-3)
        whole = torch.tensor([each.prompt_ids + reference[:-1]])
        logits = model(whole, **dial.keywords()).logits[0, -len(reference) :]
        support.assert_close(
            own, F.cross_entropy(logits, torch.tensor(reference), reduction="none")
        )
    assert late[0].ids == generations[2].ids
    assert generations[3].cached_tokens == (BLOCK_TOKENS if Texts(lm).is_by_position else 0)


def tokens_read(lm, generations, prefixes=None):
    read = []
    embeddings = lm.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        Batch(lm, generations, prefixes)
    return sum(read)


def test_a_document_is_read_once_for_each_editor_and_key():
    first, second = models_on("llama")
    document = some_ids(20 * BLOCK_TOKENS).tolist()
    prefixes = PrefixCache()

    def read(model, question, key=""):
        thinking = Thinking(model.editor, "uniform", 2) if model else Thinking()
        asked = Generation([*document, question, 5], thinking, 1, (), cache_key=key)
        count = tokens_read(first.backbone, [asked], prefixes)
        assert count == len(asked.prompt_ids) - asked.cached_tokens
        return count

    assert [read(first, 1), read(first, 2), read(None, 3)] == [642, 2, 2]
    assert [read(second, 1), read(second, 2), read(first, 4)] == [642, 2, 2]
    assert [read(first, 1, "other"), read(first, 2, "other")] == [642, 2]
    together = [Generation([*document, n, 5], Thinking(), 1, ()) for n in range(1, 5)]
    assert tokens_read(first.backbone, together) == 642 + 3 * 2


def test_the_prefix_cache_stays_within_its_bound_and_keeps_openings():
    lm = models_on("llama")[0].backbone
    prefixes = PrefixCache(megabytes=0.05)
    for seed in (0, 1, 1):
        asked = Generation(some_ids(300, seed=seed).tolist(), Thinking(), 1, ())
        Batch(lm, [asked], prefixes)
        held = [t for block in prefixes._blocks.values() for t in sum(block.layers.values(), ())]
        held += [block.states for block in prefixes._blocks.values()]
        assert sum(t.untyped_storage().nbytes() for t in held) == prefixes.size <= 0.05 * 2**20
    assert asked.cached_tokens == len(prefixes._blocks) * BLOCK_TOKENS == 128


def test_a_thought_that_is_cut_short_is_no_answer(labeller):
    system = replace(labeller, prompting=Prompting(False, (0,), answer_marker="</t>"))

    def said(prompt, text, stops=False):
        generation = system.ask(system.tokenizer.encode(prompt), Dial("uniform", 0))
        generation.tokens = [
            Token(token, 0) for token in system.tokenizer.encode(text) + [0] * stops
        ]
        return system.answer_of(generation)

    assert [said("a <t>", "hm"), said("a", "<t>hm"), said("a", "<t")] == [""] * 3
    assert [said("a <t>", "hm</t>4"), said("a <t></t>", "4"), said("a", "4")] == ["4"] * 3
    assert said("a <t>", "4", stops=True) == "4"


def test_a_window_that_leaves_text_out_is_mentioned_once(capsys):
    system = load_system(support.ROOT / "tests/fixtures/format-3/fit")
    system.editor.settings.window = 6
    system.ask([5] * 6, Dial("uniform", 2))
    assert "window" not in capsys.readouterr().err
    for _ in range(2):
        system.ask([5] * 9, Dial("uniform", 2))
    assert capsys.readouterr().err.count("window is 6 tokens") == 1
    assert system.tokens_outside_window([5] * 9) == 3
