"""Texts of different lengths in one cache. They end at the same position, with padding before.

No padding ever lies inside a text, since windows and ALiBi would count it.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..model.backbone import decoder_of, text_config
from ..model.memory import PADDING, Memory

_TAKES_PADDING: dict[type, bool] = {}
_ROUNDING = 0.1  # of a state's length; above bfloat16's, and far below a shift of position


def takes_padding(lm: PreTrainedModel) -> bool:
    """Whether padding before a text changes nothing. Some decoders count padding as positions."""
    if type(lm) not in _TAKES_PADDING:
        is_told = "position_ids" in inspect.signature(type(lm).forward).parameters
        _TAKES_PADDING[type(lm)] = is_told or _ignores_padding(lm)
    return _TAKES_PADDING[type(lm)]


def _ignores_padding(lm: PreTrainedModel) -> bool:
    ids = torch.tensor([[0, 0, 0, 0, 1, 2]], device=lm.device)
    alone = decoder_of(lm)(input_ids=ids[:, 4:]).last_hidden_state.float()
    padded = decoder_of(lm)(input_ids=ids, attention_mask=(ids > 0).long()).last_hidden_state
    return bool((padded[:, 4:] - alone).norm() < _ROUNDING * alone.norm())


def is_long(lm: PreTrainedModel, length: int) -> bool:
    """Whether LongRoPE uses its long frequencies, which a batch's longest text picks for all."""
    rope = getattr(text_config(lm), "rope_parameters", None) or {}
    return any(
        isinstance(each, dict)
        and each.get("rope_type") == "longrope"
        and length > each["original_max_position_embeddings"]
        for each in (rope, *rope.values())  # kinds of layer may each have their own
    )


def is_by_position(cache: Cache) -> bool:
    """Whether it holds only keys and values for each token, and no recurrent or pooled state."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def whole_cache(lm: PreTrainedModel) -> Cache:
    """An empty one, in which even sliding layers keep every position."""
    cache = DynamicCache(config=lm.config)
    if is_by_position(cache):
        cache.layers = [DynamicLayer() for _ in cache.layers]
    return cache


def with_sliding_layers(cache: Cache, lm: PreTrainedModel) -> Cache:
    """A `whole_cache` as the model would have kept it."""
    for number, layer in enumerate(DynamicCache(config=lm.config).layers):
        if layer.is_sliding and (whole := cache.layers[number]).is_initialized:
            layer.update(whole.keys, whole.values)
            cache.layers[number] = layer
    return cache


def stacked(batches: Sequence[Tensor], dim: int = 1, fill: int = 0) -> Tensor:
    """The sequences of all batches, padded to one length along `dim`."""
    shape = list(batches[0].shape)
    shape[0] = sum(map(len, batches))
    shape[dim] = length = max(batch.shape[dim] for batch in batches)
    whole = batches[0].new_full(shape, fill)
    for part, batch in zip(whole.split(list(map(len, batches))), batches, strict=True):
        part.narrow(dim, length - batch.shape[dim], batch.shape[dim]).copy_(batch)
    return whole


def append_sequences(cache: Cache, others: Sequence[Cache]) -> None:
    for layers in zip(cache.layers, *(other.layers for other in others), strict=True):
        if (ours := layers[0]).is_initialized:  # a layer that borrows another's keys stays empty
            ours.keys = stacked([layer.keys for layer in layers], dim=2)
            ours.values = stacked([layer.values for layer in layers], dim=2)
            if ours.is_sliding:
                ours.cumulative_length = max(layer.cumulative_length for layer in layers)


def reorder_positions(cache: Cache, order: Tensor) -> None:
    """Of a `whole_cache`. `order`, [batch, positions], has each sequence's own."""
    for layer in cache.layers:
        if layer.is_initialized:
            index = order.to(layer.keys.device)[:, None, :, None]
            layer.keys = layer.keys.gather(2, index.expand_as(layer.keys))
            layer.values = layer.values.gather(2, index.expand_as(layer.values))


def keep_last_positions(cache: Cache, count: int) -> None:
    for layer in cache.layers:
        if layer.is_initialized:
            layer.keys = layer.keys[:, :, -count:]
            layer.values = layer.values[:, :, -count:]
            if layer.is_sliding:
                layer.cumulative_length = count


def stacked_memory(memories: Sequence[Memory]) -> Memory:
    parts = {
        name: stacked(
            [getattr(memory, name) for memory in memories],
            fill=PADDING if name == "position_ids" else 0,
        )
        for name in vars(memories[0])
    }
    return replace(memories[0], **parts)


def without_empty_positions(memory: Memory) -> Memory:
    used = (memory.position_ids != PADDING).any(0)
    return memory if used.all() else memory.map(lambda part: part[:, used])
