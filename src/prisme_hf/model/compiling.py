"""Compiling one token's work for a CPU, where it is bound by reading the weights.

Products are rewritten as multiply-and-sum, which the compiler fuses with its neighbours into
loops that use every core. PyTorch's own matrix-vector product reads memory half as fast.
"""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .private import CompilerError

# A large matrix is read at this many places at once, which keeps more of the memory bus busy.
_STREAMS = 4
_LARGE = 2**19


class Compiled:
    """A function compiled on first use. Without a compiler, it says so once and runs as it is."""

    failure: str | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        # The guards have already checked the sizes.
        return torch.compile(self.function, options={"size_asserts": False})

    def __call__(self, *args: Any) -> Any:
        if Compiled.failure is None:
            try:
                return self.compiled(*args)
            except CompilerError as error:
                Compiled.failure = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"no fast path, so decoding as usual: {Compiled.failure}", stacklevel=2
                )
        return self.function(*args)


def fused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`; if this is being compiled, with its products rewritten."""
    if not torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with _MultiplyAndSum():
        return function(*args, **kwargs)


class _MultiplyAndSum(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _REWRITES.get(func, func)(*args, **kwargs or {})


def matrix_times(matrix: Tensor, vector: Tensor) -> Tensor:
    if type(matrix) is not nn.Parameter or matrix.numel() < _LARGE or len(matrix) % _STREAMS:
        return (matrix * vector).sum(1)
    return torch.cat([(rows * vector).sum(1) for rows in matrix.chunk(_STREAMS)])


def _linear(vectors: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if vectors.numel() != vectors.shape[-1] or type(weight) not in (nn.Parameter, Tensor):
        return F.linear(vectors, weight, bias)
    product = matrix_times(weight, vectors.flatten()).view(*vectors.shape[:-1], -1)
    return product if bias is None else product + bias


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _baddbmm(start: Tensor, left: Tensor, right: Tensor, alpha: float = 1) -> Tensor:
    return start + alpha * _bmm(left, right)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **options: Any
) -> Tensor:
    """PyTorch's kernel would split the graph in each layer, and its threads would start anew."""
    if query.shape[-2] > 1 or attn_mask is not None or more or options.get("is_causal"):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **options)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    grouped = query.reshape(*key.shape[:-2], -1, query.shape[-1])  # [1, key heads, group, size]
    weights = (scale * _bmm(grouped.float(), key.mT)).softmax(-1)
    return _bmm(weights, value).to(query.dtype).view(*query.shape[:-1], -1)


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
    torch.bmm: _bmm,
    torch.baddbmm: _baddbmm,
}
