"""The replacement for PyTorch's attention gives what that gives, and is what a backbone calls."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from prisme_hf import cpu_attention
from prisme_hf.cpu_attention import attention, quick_pass
from prisme_hf.inference.loading import read_lm


def inputs(length, keys, sharing, dtype=torch.float32):
    """As a model has them: heads are not contiguous, and values have a size of their own."""
    torch.manual_seed(length)
    shapes = [(length, 2 * sharing, 8), (keys, 2, 8), (keys, 2, 4)]
    return [torch.randn(2, *shape).to(dtype).transpose(1, 2).requires_grad_() for shape in shapes]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    length=st.integers(1, 300) | st.sampled_from([128, 129, 256, 1025]),
    sharing=st.integers(1, 3),
    scale=st.sampled_from([None, 1.0]),
    is_causal=st.booleans(),
)
def test_outputs_and_gradients_are_pytorchs(length, sharing, scale, is_causal):
    own = inputs(length, length, sharing)
    options = {"is_causal": is_causal, "scale": scale, "enable_gqa": True}
    found, wanted = (each(*own, **options) for each in (attention, scaled_dot_product_attention))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(each.square().sum(), own) for each in (found, wanted)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("length", [1, 200])
def test_bfloat16_is_rounded_only_at_the_end_even_with_large_scores(length):
    query, key, value = inputs(length, 200, 3, torch.bfloat16)
    mask = (torch.arange(200) >= torch.tensor([[0], [50]]))[:, None, None]
    options = {"is_causal": True} if length > 1 else {"attn_mask": mask}
    options |= {"enable_gqa": True, "scale": 8.0}
    found = attention(query, key, value, **options)
    wanted = scaled_dot_product_attention(query.float(), key.float(), value.float(), **options)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), wanted, atol=0.02, rtol=0)


def test_a_backbone_uses_it_within_a_pass_alone(base, monkeypatch):
    lm = read_lm(base)
    calls = []
    in_blocks = cpu_attention._in_blocks
    monkeypatch.setattr(cpu_attention, "has_slow_defaults", lambda: True)
    monkeypatch.setattr(cpu_attention, "_in_blocks", lambda *a: calls.append(1) or in_blocks(*a))
    ids = torch.arange(40)[None]
    with quick_pass(lm, ids):
        found = lm(ids).logits
    wanted = lm(ids).logits
    assert len(calls) == lm.config.num_hidden_layers
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
