"""Texts of different lengths in one cache. They end in the same column, with padding before."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import Cache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..model.memory import PADDING, Memory


def attends_to_all(cache: Cache) -> bool:
    """If so, padding may lie inside a text too. A sliding window would count it."""
    return all(type(layer) is DynamicLayer for layer in cache.layers)


def is_in_columns(cache: Cache) -> bool:
    """Whether it holds only keys and values for each token, and no recurrent or pooled state."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def stacked(batches: Sequence[Tensor], dim: int = 1, fill: int = 0) -> Tensor:
    """The rows of all batches, padded to one length along `dim`."""
    length = max(batch.shape[dim] for batch in batches)
    later_dims = (0, 0) * (batches[0].ndim - 1 - dim)
    return torch.cat(
        [F.pad(batch, (*later_dims, length - batch.shape[dim], 0), value=fill) for batch in batches]
    )


def append_rows(cache: Cache, other: Cache) -> None:
    for ours, theirs in zip(cache.layers, other.layers, strict=True):
        if ours.is_initialized:  # a layer that borrows another's keys stays empty
            ours.keys = stacked([ours.keys, theirs.keys], dim=2)
            ours.values = stacked([ours.values, theirs.values], dim=2)
            if ours.is_sliding:
                ours.cumulative_length = max(ours.cumulative_length, theirs.cumulative_length)


def keep_columns(cache: Cache, kept: Tensor) -> None:
    """`kept` has a flag for every column, of which a sliding layer holds only the last few."""
    for layer in cache.layers:
        if layer.is_initialized:
            own = kept[-layer.keys.shape[2] :].to(layer.keys.device)
            layer.keys = layer.keys[:, :, own]
            layer.values = layer.values[:, :, own]
            if layer.is_sliding:
                layer.cumulative_length = int(kept.sum())


def stacked_memory(first: Memory, second: Memory) -> Memory:
    parts = {
        name: stacked([part, getattr(second, name)], fill=PADDING if name == "positions" else 0)
        for name, part in vars(first).items()
    }
    return replace(first, **parts)


def without_empty_columns(memory: Memory) -> Memory:
    used = (memory.positions != PADDING).any(0)
    return memory if used.all() else memory.map(lambda part: part[:, used])
