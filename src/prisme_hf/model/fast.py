"""The fast path: the same model, with its one-token step compiled.

On a CPU there are two graphs, the decoder and the head, whose lengths are symbolic. The editor runs
between them as usual. On a GPU `generate` gets a static cache, for which transformers itself
compiles the step into a CUDA graph.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from .backbone import Decoded, decoder_name, decoder_of
from .compiling import Compiled, fused
from .int8 import in_int8
from .private import with_submodule
from .static import StaticLayer, for_step, mark_length
from .versions import CACHE

# A shorter cache takes the stock path, since it would need a graph of its own.
_SHORTEST_CACHE = 2


def fast_backbone(lm: PreTrainedModel, int8: bool = False) -> PreTrainedModel:
    """A model that shares the weights of `lm`, and decodes single tokens by the compiled step."""
    if int8 and any(not weight.is_cpu for weight in lm.parameters()):
        raise ValueError("the int8 fast path needs the whole backbone on a CPU")
    fast = with_submodule(lm, decoder_name(lm), _FastDecoder(decoder_of(lm), int8))
    for name, child in lm.named_children():
        if child is lm.get_output_embeddings():
            fast = with_submodule(fast, name, _FastHead(child, int8))
    return fast


class _CompiledDecoder(Compiled):
    def sample(self, *args: Any) -> tuple[Any, ...] | None:
        """None for a sliding window, whose count of tokens would be fixed in a stored graph."""
        cache, *others = args
        if not all(isinstance(layer, StaticLayer) for layer in cache.layers):
            return None
        short = copy.copy(cache)
        short.layers = [layer.first(_SHORTEST_CACHE) for layer in cache.layers]
        return short, *others

    def mark_lengths(self, *args: Any) -> None:
        for layer in args[0].layers:
            mark_length(layer)


@_CompiledDecoder
def _decoder_step(
    decoder: nn.Module, cache: DynamicCache, ids: Tensor, positions: Tensor | None, layers: Any
) -> tuple[Tensor, Any]:
    """Plain tuples come back, since a stored graph cannot rebuild transformers' outputs."""
    inputs = {"input_ids": ids, "position_ids": positions, "output_hidden_states": layers}
    decoded = fused(decoder, **inputs, **{CACHE: cache}, use_cache=True)
    return decoded.last_hidden_state, decoded.hidden_states


@Compiled
def _head_step(head: nn.Module, hidden: Tensor) -> Tensor:
    return fused(head, hidden)


class _StandIn(nn.Module):
    """Answers for a module in everything but its forward."""

    def __init__(self, stock: nn.Module, int8: bool) -> None:
        super().__init__()
        self.stock = stock
        self.compilable = (in_int8(stock) if int8 else stock,)  # in a tuple, so as not to be saved

    def stepper(self) -> nn.Module:
        """Rounded weights are slower than any, unless they are compiled."""
        return self.stock if Compiled.failure else self.compilable[0]

    def __getattr__(self, name: str) -> Any:
        stock = super().__getattr__("stock")
        return stock if name == "stock" else getattr(stock, name)


class _FastDecoder(_StandIn):
    def forward(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        cache: Any = kwargs.get(CACHE)
        mask = kwargs.get("attention_mask")
        if (
            _is_single(input_ids, 0)
            and type(cache) is DynamicCache
            and not any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)
            and cache.get_seq_length() >= _SHORTEST_CACHE
            and (mask is None or (mask.ndim == 2 and mask.all()))
            and not kwargs.get("output_attentions")
        ):
            # The backbone's layers alone, so that the graph does not depend on the editor's.
            own = copy.copy(cache)
            depth = self.config.get_text_config().num_hidden_layers
            own.layers = [for_step(each) for each in cache.layers[:depth]]
            ids, positions = (_plain(t) for t in (input_ids, kwargs.get("position_ids")))
            layers = kwargs.get("output_hidden_states")
            final, inner = _decoder_step(self.stepper(), own, ids, positions, layers)
            return Decoded(last_hidden_state=final, hidden_states=inner, **{CACHE: cache})
        return self.stock(input_ids=input_ids, **kwargs)


class _FastHead(_StandIn):
    def forward(self, hidden: Tensor) -> Tensor:
        if _is_single(hidden, 1):
            return _head_step(self.stepper(), _plain(hidden))
        return self.stock(hidden)


def _is_single(tensor: Tensor | None, trailing: int) -> bool:
    """One token on a CPU, with no gradient wanted."""
    if tensor is None or torch.is_grad_enabled() or not tensor.is_cpu:
        return False
    return tensor.shape[: tensor.ndim - trailing].numel() == 1


def _plain(tensor: Tensor | None) -> Any:
    """A slice keeps its parent's strides, and the compiler would tell those apart."""
    return None if tensor is None else tensor.flatten().clone().view(tensor.shape)
