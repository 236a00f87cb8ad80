"""One token at batch 1 skips a batch's bookkeeping, and must get the same results."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUTERS, assert_close, randomised, some_ids, tiny_lm

from prisme_hf.model import stepping
from prisme_hf.model.routers import router_class
from prisme_hf.model.stepping import Step, think_step, think_without_waiting
from prisme_hf.model.versions import CACHE


@pytest.mark.parametrize("editor", ["sparse", "dense", "recurrent"])
@settings(max_examples=4)
@given(window=st.integers(1, 40), length=st.integers(12, 60))
def test_a_step_equals_the_whole_text(editor, window, length):
    model = randomised(tiny_lm(), editor=editor, window=window)
    ids = some_ids(1, length + 2)
    with (
        torch.no_grad(),
        mock.patch.object(stepping, "noted", wraps=stepping.noted) as steps,
    ):
        for router in ROUTERS:
            dial = {"budget": 8, "router": router}
            whole = model(ids, logits_to_keep=2, **dial)
            cache = model(ids[:, :length], use_cache=True, logits_to_keep=1, **dial)[CACHE]
            for at in range(2):
                step = model(ids[:, length + at, None], **{CACHE: cache}, **dial)
                assert torch.equal(step.actions_taken, whole.actions_taken[:, at, None])
                assert_close(step.logits[:, 0], whole.logits[:, at])
    assert steps.call_count == 2 * len(ROUTERS)


@pytest.mark.parametrize("odd", [{"attention_mask": [[1] * 13 + [0]]}, {"position_ids": [[0]]}])
@torch.no_grad()
def test_padding_and_a_new_text_are_left_to_the_editor(odd):
    model, ids = randomised(tiny_lm()), some_ids(1, 14)
    cache = model(ids[:, :13], use_cache=True)[CACHE]
    model(ids[:, 13:], **{CACHE: cache}, **{key: torch.tensor(value) for key, value in odd.items()})
    position = cache.layers[-1].memory.positions[0, -1]
    assert position == (0 if "position_ids" in odd else -1)


def a_step(model, seed):
    memory = model(some_ids(1, 13, seed=seed), use_cache=True)[CACHE].layers[-1].memory
    return Step(memory, model.backbone.lm_head.weight, some_ids(1, 1), torch.randn(1, 1, 4, 32))


@pytest.mark.parametrize("name", ROUTERS)
@torch.no_grad()
def test_stopping_by_masks_equals_stopping(name):
    model = randomised(tiny_lm())
    router = router_class(name)(model.editor, model.get_output_embeddings())
    counts = set()
    for seed in range(12):
        step = a_step(model, seed)
        expected = think_step(router, 8, step)
        memory, *place = stepping.noted(model.editor, step)
        start = model.editor.begin(memory, *place, step.features[0, :, -1])
        edited, actions = think_without_waiting(router, 8, memory, start)
        assert torch.equal(actions, expected.actions)
        assert_close(edited, expected.edited)
        counts.add(int(actions))
    assert len(counts) > 1 or name in ("random", "uniform", "fixed")


@pytest.mark.parametrize("editor", ["sparse", "dense", "recurrent"])
@pytest.mark.parametrize("router", ["uniform", "random", "fixed"])
@torch.no_grad()
def test_at_a_fixed_budget_a_generated_token_reads_nothing_back(editor, router):
    """The meta device has no values to read, and refuses to mix its tensors with the CPU's."""
    model = randomised(tiny_lm(), editor=editor)
    cache = model(some_ids(1, 13), use_cache=True)[CACHE]
    *layers, ours = cache.layers
    assert ours.is_one_text()
    ours.memory = ours.memory.map(lambda part: part.to("meta"))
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
