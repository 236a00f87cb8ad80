"""The editor's memory as one extra layer of a transformers cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .editor import Editor
from .memory import Memory


class Tokens(NamedTuple):
    """Tokens as the backbone left them. All but `hidden` are [batch, columns]."""

    ids: Tensor
    hidden: Tensor
    real: Tensor  # not padding
    starts: Tensor  # the first of a packed text

    def packed(self) -> Tensor:
        flags = torch.stack([self.ids, self.real, self.starts], -1)
        return torch.cat([self.hidden.float(), flags], -1)

    @classmethod
    def unpacked(cls, packed: Tensor) -> "Tokens":
        ids, real, starts = packed[..., -3:].unbind(-1)
        return cls(ids.long(), packed[..., :-3], real.bool(), starts.bool())

    def memorised(self, editor: Editor, head_rows: Tensor, earlier: Tensor | None = None) -> Memory:
        vectors = head_rows[self.ids.to(head_rows.device)].to(self.hidden.device)
        return editor.memorise(vectors, self.hidden, self.real, self.starts, earlier)


class MemoryLayer(DynamicLayer):
    """`values` holds each noted token's key and note; `keys`, the later tokens not yet noted.

    Tokens wait while the budget is 0, which so costs no editor code at all. Both tensors are
    [batch, columns, channels] in float32, and transformers reorders them like any layer's. The
    layer grows even inside a static cache: the editor runs outside the backbone's compiled graph,
    and a sliding-window cache could not say how long the text may become.
    """

    is_compileable = True
    is_initialized: bool
    keys: Tensor
    values: Tensor

    @classmethod
    def of(cls, cache: Cache, past_length: int, editor: Editor, hidden: Tensor) -> "MemoryLayer":
        if not cache.layers or not isinstance(cache.layers[-1], cls):
            cache.layers.append(cls())
        layer = cache.layers[-1]
        if (seen := layer.get_seq_length()) != past_length:
            raise ValueError(
                f"this cache holds {past_length} tokens, but the editor has seen {seen}: "
                "fill it with the PRISME model itself, at any budget"
            )
        if not past_length:
            sizes = (hidden.shape[-1] + 3, editor.key.out_features + editor.settings.width + 1)
            layer.keys, layer.values = (hidden.new_zeros(len(hidden), 0, n).float() for n in sizes)
            layer.device, layer.is_initialized = hidden.device, True
        return layer

    def get_seq_length(self) -> int:
        return self.values.shape[1] + self.keys.shape[1] if self.is_initialized else 0

    def crop(self, tokens_to_remove: int) -> None:
        if self.is_initialized:
            kept = max(0, self.get_seq_length() - abs(tokens_to_remove))
            self.keys = self.keys[:, : max(0, kept - self.values.shape[1])]
            self.values = self.values[:, :kept]

    def postpone(self, tokens: Tokens) -> None:
        self.keys = torch.cat([self.keys, tokens.packed()], 1)

    def remember(self, editor: Editor, head_rows: Tensor, tokens: Tokens) -> Memory:
        """Note the waiting tokens and these, and return the memory of the whole text."""
        if self.keys.shape[1]:
            tokens = Tokens.unpacked(torch.cat([self.keys, tokens.packed()], 1))
            self.keys = self.keys[:, :0].clone()
        size, noted = editor.key.out_features, self.values.shape[1]
        new = tokens.memorised(editor, head_rows, self.values[..., size:] if noted else None)
        self.values = torch.cat([self.values, torch.cat([new.keys, new.notes[:, noted:]], -1)], 1)
        return Memory(self.values[..., :size].to(new.keys.dtype), new.notes)
