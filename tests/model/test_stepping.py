"""One token at batch 1 skips a batch's bookkeeping, and must get the same results."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUTERS, assert_close, randomised, some_ids, tiny_lm


@pytest.mark.parametrize("editor", ["sparse", "dense", "recurrent"])
@settings(max_examples=4)
@given(key_window=st.integers(1, 7), context_window=st.integers(1, 7), length=st.integers(9, 300))
def test_a_step_equals_the_whole_text(editor, key_window, context_window, length):
    model = randomised(
        tiny_lm(), editor=editor, key_window=key_window, context_window=context_window
    )
    ids = some_ids(1, length + 2)
    with (
        torch.no_grad(),
        mock.patch.object(model.editor, "begin_step", wraps=model.editor.begin_step) as steps,
    ):
        for router in ROUTERS:
            dial = {"budget": 8, "router": router}
            whole = model(ids, logits_to_keep=2, **dial)
            cache = model(ids[:, :length], use_cache=True, logits_to_keep=1, **dial).cache
            for at in range(2):
                step = model(ids[:, length + at, None], cache=cache, **dial)
                assert torch.equal(step.actions_taken, whole.actions_taken[:, at, None])
                assert_close(step.logits[:, 0], whole.logits[:, at])
    assert steps.call_count == 2 * len(ROUTERS)


@pytest.mark.parametrize("odd", [{"attention_mask": [[1] * 9 + [0]]}, {"position_ids": [[0]]}])
@torch.no_grad()
def test_padding_and_a_new_text_are_left_to_the_editor(odd):
    model, ids = randomised(tiny_lm()), some_ids(1, 10)
    cache = model(ids[:, :9], use_cache=True).cache
    model(ids[:, 9:], cache=cache, **{key: torch.tensor(value) for key, value in odd.items()})
    position = cache.layers[-1].memory.positions[0, -1]
    assert position == (0 if "position_ids" in odd else -1)
