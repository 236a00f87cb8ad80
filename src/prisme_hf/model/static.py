"""A static cache inside a dynamic one: buffers with room to spare, which a step writes in place.

Transformers' own static cache attends over all its room, and would be compiled for each size.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .private import of_any_length

_SPARE_COLUMNS = 256


def for_step(layer: Any) -> Any:
    """What the compiled step gets in place of one layer of a batch of one."""
    if type(layer) is not DynamicLayer:  # a sliding window stays short, and rolls itself
        layer.keys = layer.keys.contiguous()
        layer.values = layer.values.contiguous()
        return layer
    layer.keys, keys = _lengthened(layer.keys)
    layer.values, values = _lengthened(layer.values)
    return StaticLayer(keys, values)


def mark_length(layer: Any) -> None:
    """Of a layer from `for_step`, so that one graph serves texts of any length."""
    for states in (layer.keys, layer.values):
        of_any_length(states, 0 if isinstance(layer, StaticLayer) else 2)


class StaticLayer(DynamicLayer):
    """Its tensors are [columns, heads, size], and their last column awaits the new token."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys = keys
        self.values = values
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self.keys.shape[0] - 1

    def first(self, tokens: int) -> "StaticLayer":
        """A copy that holds only so many."""
        return StaticLayer(self.keys[: tokens + 1].clone(), self.values[: tokens + 1].clone())

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        last = torch.full((1,), self.get_seq_length())
        self.keys[last] = keys[:, :, 0]
        self.values[last] = values[:, :, 0]
        return _by_head(self.keys), _by_head(self.values)


def _lengthened(states: Tensor) -> tuple[Tensor, Tensor]:
    """One more column: as transformers lays it out, and the same memory by column."""
    _, heads, columns, size = states.shape
    # Taken, not shared: of two caches that go on from one tensor, the second gets a copy.
    buffer = vars(states).pop("buffer", None)
    if buffer is None or len(buffer) == columns:
        buffer = states.new_empty(columns + _SPARE_COLUMNS, heads, size)
        buffer[:columns] = states[0].transpose(0, 1)
    by_column = buffer[: columns + 1].detach()  # or the compiler would note the buffer's length
    longer = _by_head(by_column)
    vars(longer)["buffer"] = buffer
    return longer, by_column


def _by_head(by_column: Tensor) -> Tensor:
    return by_column[None].transpose(1, 2)
