"""Quicker attention for a backbone, on the CPUs for which `products.py` has quicker products.

There PyTorch's fused kernel takes two to three times as long as plain products on a prompt, and in
bfloat16 it has a slow path for a single query. The backbone's calls of it are intercepted, so
there is no code for any architecture, and the user's model is not changed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from .products import has_slow_defaults, quick_products

_FEWEST_POSITIONS = 32
_BLOCK = 128  # positions whose scores are held at once
# Positions. Beyond, the fused kernel is the quicker in float32, and training needs its low memory.
_MOST_IN_BLOCKS = {torch.float32: 1024, torch.bfloat16: 2048}


@contextmanager
def quick_pass(lm: PreTrainedModel, ids: Tensor) -> Iterator[None]:
    """For one pass of the backbone over `ids`, [batch, positions]."""
    gains = lm.dtype == torch.bfloat16 or ids.shape[1] >= _FEWEST_POSITIONS
    is_replaced = gains and ids.is_cpu and has_slow_defaults()
    with quick_products(ids.numel()), AttendingWith(attention) if is_replaced else nullcontext():
        yield


class AttendingWith(TorchFunctionMode):
    """A context in which `replacement` gets every call of PyTorch's attention."""

    def __init__(self, replacement: Callable[..., Tensor]) -> None:
        self.replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and not torch.compiler.is_compiling():
            func = self.replacement
        return func(*args, **kwargs or {})


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """As `F.scaled_dot_product_attention`. Scores are in float32, except under autocast."""
    options |= {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    fused: Callable[..., Tensor] = partial(F.scaled_dot_product_attention, **options)
    length = query.shape[-2]
    if query.ndim != 4 or dropout_p:
        return fused(query, key, value)
    if length == 1 and query.dtype == torch.bfloat16:
        return fused(query.expand(-1, -1, 2, -1), key, value)[:, :, :1]
    if not (is_causal and attn_mask is None and _FEWEST_POSITIONS <= length == key.shape[-2]):
        return fused(query, key, value)
    is_16_bit = query.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")
    inputs = [each.float() if is_16_bit else each for each in (query, key, value)]
    if length > _MOST_IN_BLOCKS.get(inputs[0].dtype, 0):
        return fused(*inputs).to(query.dtype)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    return _in_blocks(inputs[0] * scale, *inputs[1:]).to(query.dtype)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention, in which a block of queries meets no later block of keys.

    All are [batch, heads, positions, size]. Heads that share their keys are one matrix.
    """
    batch, heads, length, _ = query.shape
    sharing = heads // key.shape[1]
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    # [batch * heads of keys, positions * sharing, size]
    query = query.reshape(len(key), sharing, length, -1).transpose(1, 2).flatten(1, 2)
    # Each block's mask is a window of this one: [block * sharing, positions + block].
    mask = query.new_full((_BLOCK, length + _BLOCK), -torch.inf).triu(length + 1)
    mask = mask.repeat_interleave(sharing, 0)
    blocks = []
    for number, block in enumerate(query.split(_BLOCK * sharing, 1)):
        start, end = number * _BLOCK, min(length, (number + 1) * _BLOCK)
        own_mask = mask[: block.shape[1], length - start :][:, :end]
        scores = torch.baddbmm(own_mask, block, key[:, :end].mT)
        blocks.append(scores.softmax(-1) @ value[:, :end])
    attended = torch.cat(blocks, 1).unflatten(1, (length, sharing)).transpose(1, 2)
    return attended.reshape(batch, heads, length, -1)
