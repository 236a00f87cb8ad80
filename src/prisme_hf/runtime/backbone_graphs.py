"""A backbone's graphs, traced from transformers' own modules, with no code for any architecture.

Two kinds of operation are traced as ONNX Runtime's own: attention, which then writes into its cache
in place, and products with weights, which can then be run in 8 bits.
"""

import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from ..model.backbone import decoder_of, logits_of
from ..model.private import set_attention
from ..model.versions import CACHE
from .tracing import Tensors, trace

_ATTENTION = "prisme_onnx"
_SAMPLE = (2, 3, 7, 11)  # texts, new tokens, all tokens, and the cache's room


def decoder_graph(lm: PreTrainedModel, shape: tuple[int, int, int]) -> bytes:
    """From `input_ids`, `position_ids`, `attention_mask` and `cache.N` to `states`, `new.cache.N`.

    `shape` is the cache's: its layers, and their heads and head size. Keys and values alternate.
    `states` is [layers + 1, texts, tokens, d], from the embeddings to the final state.
    """
    decoder = _traceable(decoder_of(lm))
    set_attention(decoder, _ATTENTION)

    def step(given: Tensors) -> Tensors:
        inputs = {name: given[name] for name in ("input_ids", "position_ids", "attention_mask")}
        layers = [_Layer(given, number) for number in range(shape[0])]
        inputs |= {CACHE: Cache(layers=layers)}
        decoded = decoder(**inputs, use_cache=True, output_hidden_states=True)
        states = torch.stack([*decoded.hidden_states[:-1], decoded.last_hidden_state])
        caches = enumerate(chain.from_iterable(layer.present for layer in layers))
        return {"states": states} | {f"cache.{number}": part for number, part in caches}

    texts, new, length, room = _SAMPLE
    sample = {name: torch.ones(texts, new).long() for name in ("input_ids", "position_ids")}
    sample["attention_mask"] = torch.ones(texts, length).long()
    varying = dict.fromkeys(sample, (0, 1))
    for name in (f"cache.{number}" for number in range(2 * shape[0])):
        sample[name] = torch.zeros(texts, shape[1], room, shape[2])
        varying[name] = (0, 2)
    return trace(decoder, step, sample, varying)


def product_graph(layer: nn.Linear) -> bytes:
    """From `hidden`, [tokens, d], to the LM head's `logits`, before any cap or scale."""
    owner = _traceable(layer)
    sample = {"hidden": torch.zeros(2, layer.in_features)}
    return trace(owner, lambda given: {"logits": owner(given["hidden"])}, sample, {"hidden": [0]})


def logits_graph(lm: PreTrainedModel) -> bytes:
    """The same, with whatever the model does to the head's output."""
    owner: Any = _traceable(lm)
    sample = {"hidden": torch.zeros(2, lm.get_output_embeddings().in_features)}
    return trace(
        owner, lambda given: {"logits": logits_of(owner, given["hidden"])}, sample, {"hidden": [0]}
    )


def _traceable(module: nn.Module) -> nn.Module:
    """A copy that shares its parameters."""
    other = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    for layer in other.modules():
        if type(layer) in (nn.Linear, Conv1D):
            layer.is_transposed = type(layer) is nn.Linear  # type: ignore[assignment]
            layer.__class__ = _Product
    return other


class _Product(nn.Module):
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool

    def forward(self, vectors: Tensor) -> Tensor:
        product = torch.onnx.ops.symbolic(
            "com.microsoft::FusedMatMul",
            (vectors, self.weight),
            {"transB": int(self.is_transposed)},
            dtype=vectors.dtype,
            shape=(*vectors.shape[:-1], self.weight.shape[not self.is_transposed]),
            version=1,
        )
        return product if self.bias is None else product + self.bias


class _Layer(DynamicLayer):
    """It hands itself to `_attend` along with the new keys, and holds what that returns."""

    def __init__(self, given: Tensors, number: int) -> None:
        super().__init__()
        self.past = given[f"cache.{2 * number}"], given[f"cache.{2 * number + 1}"]
        self.mask = given["attention_mask"]
        self.new_tokens = given["input_ids"].shape[1]
        self.present: list[Tensor] = []

    def get_seq_length(self) -> int:
        return self.mask.shape[1] - self.new_tokens

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        return keys, (values, self)


def _attend(
    module: nn.Module, query: Tensor, keys: Tensor, values: Any, mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """As transformers' attention functions. Tensors are [texts, heads, new tokens, head size]."""
    values, layer = values
    texts, heads, tokens, size = query.shape
    new = [part.transpose(1, 2).flatten(2) for part in (query, keys, values)]
    length = torch.scalar_tensor(layer.mask.shape[1], dtype=torch.int32)
    last = (length - 1).expand(texts)
    settings: dict[str, Any] = {"num_heads": heads, "kv_num_heads": keys.shape[1]}
    settings |= {"scale": float(options.get("scaling") or size**-0.5)}
    settings |= {"softcap": float(options.get("softcap") or 0)}
    attended, *layer.present = torch.onnx.ops.symbolic_multi_out(
        "com.microsoft::GroupQueryAttention",
        [*new, *layer.past, last, length, None, None, None, mask],
        settings,
        dtypes=[query.dtype] * 3,
        shapes=[new[0].shape, *(past.shape for past in layer.past)],
        version=1,
    )
    return attended.view(texts, tokens, heads, size), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, eager_mask)
