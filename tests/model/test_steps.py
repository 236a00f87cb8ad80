"""A token at a time, on any device, gives what one pass over the whole text gives."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model
from support import EDITOR, ROUTERS, assert_close, randomised, small_tokenizer, some_ids, tiny_lm

from prisme_hf import PrismeForCausalLM
from prisme_hf.model.routers import router_class
from prisme_hf.model.versions import CACHE


@pytest.fixture(autouse=True, scope="module")
def no_gradients():
    with torch.no_grad():
        yield


def assert_same(output, expected, at=slice(None)):
    assert torch.equal(output.actions_taken, expected.actions_taken[:, at])
    assert_close(output.logits, expected.logits[:, at])


def test_a_step_after_padding():
    model, ids = randomised(tiny_lm()), some_ids(3, 20) % 9
    mask = torch.ones_like(ids)
    mask[0, :4] = mask[1, 7:11] = 0
    mask[2, 16:18] = 0  # just before a step
    cache = model(ids[:, :18], attention_mask=mask[:, :18], use_cache=True)[CACHE]
    step = model(ids[:, 18:19], attention_mask=mask[:, :19], **{CACHE: cache})
    assert_same(step, model(ids, attention_mask=mask), slice(18, 19))


@given(st.lists(st.integers(0, 509), min_size=1, max_size=10))
def test_words_are_spelt_alike_in_steps(speller, tokens):
    model, opening = speller
    ids = torch.tensor([opening + tokens])
    expected = model(ids, use_cache=True)[CACHE].layers[-1].memory
    cache = model(ids[:, :1], use_cache=True)[CACHE]
    for token in ids[0, 1:]:
        model(token[None, None], **{CACHE: cache})
    for name, part in vars(cache.layers[-1].memory).items():
        assert_close(part, getattr(expected, name))


@pytest.fixture(scope="module")
def speller():
    """Its last ten tokens are not in the table of spellings."""
    lm = tiny_lm(vocab_size=510)
    tokenizer = small_tokenizer()
    model = PrismeForCausalLM.from_backbone(lm, tokenizer=tokenizer, **EDITOR)
    return model, tokenizer.encode("The Marie MARIE marie, x")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_a_cache_can_be_copied_cropped_and_paused(copied):
    model, ids = randomised(tiny_lm()), some_ids(1, 16)
    expected = model(ids)
    cache = model(ids[:, :10], use_cache=True)[CACHE]
    model(ids[:, 10:11], **{CACHE: cache})
    other = copied(cache)
    model(ids[:, :1], **{CACHE: cache})
    before = cache.layers[-1].memory
    cache.crop(-1)
    for each in (cache, other):
        assert_same(model(ids[:, 11:12], **{CACHE: each}), expected, slice(11, 12))
        model(ids[:, 12:13], **{CACHE: each}, budget=0)
        for at in (13, 14):
            assert_same(model(ids[:, at, None], **{CACHE: each}), expected, slice(at, at + 1))
    assert before.ids[0, -1] == ids[0, 0]


def test_a_hook_or_a_lora_on_the_editor_is_honoured():
    ids = some_ids(1, 9)
    hooked, wrapped = randomised(tiny_lm()), randomised(tiny_lm())
    before = hooked(ids).logits
    hooked.editor.marks.send.register_forward_hook(lambda _, __, sent: sent * 0)
    lora = LoraConfig(target_modules=["say", "query"], init_lora_weights=False)
    inject_adapter_in_model(lora, wrapped.editor)
    for model in (hooked, wrapped):
        assert not torch.allclose(model(ids).logits, before, atol=1e-2)


def test_a_caller_may_reuse_the_tensor_of_a_token_that_waits():
    model, ids = randomised(tiny_lm()), some_ids(1, 9)
    cache = model(ids[:, :5], use_cache=True)[CACHE]
    token = ids[:, :1].clone()
    for at in range(5, 9):
        output = model(token.copy_(ids[:, at, None]), **{CACHE: cache}, budget=4 * (at == 8))
    assert_same(output, model(ids, budget=4), slice(8, 9))


@pytest.mark.parametrize("odd", [{"attention_mask": [[1] * 13 + [0]]}, {"position_ids": [[0]]}])
def test_padding_and_a_new_text_are_left_to_the_editor(odd):
    model, ids = randomised(tiny_lm()), some_ids(1, 14)
    cache = model(ids[:, :13], use_cache=True)[CACHE]
    model(ids[:, 13:], **{CACHE: cache}, **{key: torch.tensor(value) for key, value in odd.items()})
    position = cache.layers[-1].memory.position_ids[0, -1]
    assert position == (0 if "position_ids" in odd else -1)


@pytest.mark.parametrize("name", ROUTERS)
def test_stopping_by_flags_equals_stopping(name):
    model = randomised(tiny_lm())
    editor = model.editor
    router = router_class(name)(editor, model.get_output_embeddings())
    memory = model(some_ids(1, 13), use_cache=True)[CACHE].layers[-1].memory
    columns = torch.arange(13)
    start = editor.begin(memory, 0 * columns, columns, torch.randn(13, 32))
    expected, counts = editor.spend(memory, start, router, 8)
    edited, actions = editor.spend(memory, start, router, 8, is_active=columns >= 0)
    assert torch.equal(actions, counts)
    assert_close(edited, expected)
    assert len(counts.unique()) > 1 or name in ("random", "uniform", "fixed")


@pytest.mark.parametrize("editor", ["sparse", "dense", "recurrent"])
@pytest.mark.parametrize("router", ["uniform", "random", "fixed"])
def test_at_a_fixed_budget_a_generated_token_reads_nothing_back(editor, router):
    """The meta device has no values to read, and refuses to mix its tensors with the CPU's."""
    model = randomised(tiny_lm(), editor=editor)
    cache = model(some_ids(1, 13), use_cache=True)[CACHE]
    *layers, ours = cache.layers
    assert ours.is_one_text()
    ours._memory = ours.memory.map(lambda part: part.to("meta"))
    for layer in layers:
        layer.keys, layer.values = layer.keys.to("meta"), layer.values.to("meta")
    inputs = model.to("meta").prepare_inputs_for_generation(
        some_ids(1, 14).to("meta"),
        **{CACHE: cache},
        next_sequence_length=1,
        budget=8,
        router=router,
    )
    with mock.patch("torch.is_autocast_enabled", return_value=False):  # it knows no meta device
        assert model(**inputs).logits.shape == (1, 1, 64)
    assert ours.memory.length == 14
