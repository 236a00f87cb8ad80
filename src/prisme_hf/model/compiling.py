"""Compiling one token's work for a CPU, where it is bound by reading the weights.

Products are rewritten as multiply-and-sum, which the compiler fuses with its neighbours into
loops that use every core. PyTorch's own matrix-vector product reads memory half as fast.
"""

import logging
import threading
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .graphs import OPTIONS, compiled_and_stored, fingerprint, loaded
from .private import CompilerError

_LOG = logging.getLogger(__name__)
_COMPILING = threading.Lock()

# A large matrix is read at this many places at once, which keeps more of the memory bus busy.
_STREAMS = 4
_LARGE = 2**19


class Compiled:
    """A function of a module, compiled on first use. Without a compiler it says so, and runs."""

    failure: str | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.graphs: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()
        self.unstorable: WeakSet[nn.Module] = WeakSet()

    def sample(self, *args: Any) -> tuple[Any, ...] | None:
        """Arguments like these but of a fixed size, or None if their graph cannot be stored."""
        return args

    def mark_lengths(self, *args: Any) -> None:
        """Tell the compiler which sizes vary. A stored graph's guards refuse such marks."""

    @cached_property
    def ordinary(self) -> Callable[..., Any]:
        """It is traced in every process, but may have several graphs, and breaks in them."""
        return torch.compile(self.function, options=OPTIONS)

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        if Compiled.failure is None:
            try:
                if graph := self._stored(module, *args):
                    return graph(module, *args)
                self.mark_lengths(*args)
                return self.ordinary(module, *args)
            except CompilerError as error:
                Compiled.failure = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"no fast path, so decoding as usual: {Compiled.failure}", stacklevel=2
                )
        return self.function(module, *args)

    def _stored(self, module: nn.Module, *args: Any) -> Any:
        """The graph that is kept on disk for these arguments, if one can be."""
        with _COMPILING:
            graphs = self.graphs.setdefault(module, {})
            for graph in graphs.values():
                if graph.guard_check(module, *args):
                    return graph
            if module in self.unstorable or (sample := self.sample(*args)) is None:
                return None
            try:
                name = fingerprint(self.function, module, *sample)
                if name not in graphs:  # or it depends on something that the sample does not show
                    graphs[name] = self._load_or_compile(name, module, *args)
                    return graphs[name]
            except Exception as error:  # PyTorch calls precompiling experimental
                _LOG.info("this model's graph cannot be stored: %s", error)
            self.unstorable.add(module)
            return None

    def _load_or_compile(self, name: str, module: nn.Module, *args: Any) -> Any:
        if not (graph := loaded(self.function, name, module, *args)):
            self.mark_lengths(*args)
            graph = compiled_and_stored(self.function, name, module, *args)
        graph.disable_guard_check()  # `_stored` has checked them
        return graph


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


def _product(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *more: Any, **options: Any
) -> Tensor:
    """PyTorch's kernel would split the graph in each layer, and its threads would start anew."""
    if query.shape[-2] > 1 or attn_mask is not None or more or options.get("is_causal"):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *more, **options)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    grouped = query.reshape(*key.shape[:-2], -1, query.shape[-1])  # [1, key heads, group, size]
    weights = (scale * _product(grouped.float(), key.mT)).softmax(-1)
    return _product(weights, value).to(query.dtype).view(*query.shape[:-1], -1)


_REWRITES: dict[Any, Callable[..., Tensor]] = {
    F.linear: _linear,
    F.scaled_dot_product_attention: _attention,
}
