"""The editor's state, as one extra layer of a transformers cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .editor import Editor
from .features import Features
from .memory import Memory


class Tokens(NamedTuple):
    """Tokens as the backbone left them. All start [batch, columns]."""

    ids: Tensor
    features: Features
    real: Tensor  # not padding
    starts: Tensor  # the first of a packed text

    def memorised(self, editor: Editor, head_rows: Tensor, earlier: Memory | None = None) -> Memory:
        return editor.memorise(head_rows, self.ids, self.features, self.real, self.starts, earlier)


class Share(NamedTuple):
    """One adapter's rows of a batch that several share."""

    adapter: str
    rows: list[int]


class EditorCache(DynamicLayer):
    """`memory` holds the tokens noted so far, and `waiting` the later ones.

    Tokens wait while the budget is 0, which therefore runs no editor code at all. The layer grows
    even inside a static cache: the editor runs outside the backbone's compiled graph, and a
    sliding-window cache could not say how long the text may become.
    """

    is_compileable = True
    memory: Memory | None
    waiting: Tokens | None
    _is_one_text: bool | None

    def __init__(self, share: Share | None = None) -> None:
        super().__init__()
        self.share = share
        self.is_initialized = True
        self.reset()

    @classmethod
    def within(cls, cache: Cache, past_length: int, share: Share | None) -> "EditorCache":
        """The editor's layer of `cache`, which is added after the backbone's on first use."""
        ours = (layer for layer in reversed(cache.layers) if isinstance(layer, cls))
        layer = next((layer for layer in ours if layer.share == share), None)
        if layer is None:
            cache.layers.append(layer := cls(share))
        if (seen := layer.get_seq_length()) != past_length:
            raise ValueError(
                f"this cache holds {past_length} tokens, but the editor has seen {seen}: "
                "fill it with the PRISME model itself, at any budget"
            )
        return layer

    def is_one_text(self) -> bool:
        """Whether the first row's memory is one text with no padding. A GPU is asked only once."""
        if self._is_one_text is None and self.memory:
            self._is_one_text = int(self.memory.positions[0, -1]) == self.memory.length - 1
        return bool(self._is_one_text)

    def postpone(self, tokens: Tokens) -> None:
        self.waiting = self._after_waiting(tokens)

    def remember(self, editor: Editor, head_rows: Tensor, tokens: Tokens) -> Memory:
        """Note the waiting tokens and these, and return the memory of the whole text."""
        self.memory = self._after_waiting(tokens).memorised(editor, head_rows, self.memory)
        self.waiting = None
        self._is_one_text = None
        return self.memory

    def _after_waiting(self, tokens: Tokens) -> Tokens:
        if self.waiting is None:
            return tokens
        return Tokens(*(torch.cat(pair, 1) for pair in zip(self.waiting, tokens, strict=True)))

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.memory = self.memory and self.memory.map(change)
        self.waiting = self.waiting and Tokens(*map(change, self.waiting))
        self._is_one_text = None

    # What transformers asks of every layer.

    def reset(self) -> None:
        self.memory = None
        self.waiting = None
        self._is_one_text = None

    def get_seq_length(self) -> int:
        noted = self.memory.length if self.memory else 0
        return noted + (self.waiting.ids.shape[1] if self.waiting else 0)

    def crop(self, tokens_to_remove: int) -> None:
        kept = max(0, self.get_seq_length() - abs(tokens_to_remove))
        noted = min(kept, self.memory.length if self.memory else 0)
        waiting = self.waiting or ()
        self.memory = (
            self.memory.map(lambda part: part[:, :noted]) if self.memory and noted else None
        )
        self.waiting = Tokens(*(p[:, : kept - noted] for p in waiting)) if kept > noted else None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.share:  # a beam's parent has the same prompt, and so the same adapter
            rows = torch.tensor(self.share.rows, device=beam_idx.device)
            beam_idx = torch.searchsorted(rows, beam_idx[rows].long())
        self._map(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        own: Tensor | list[int] = indices
        if self.share:
            adapter, rows = self.share
            chosen = torch.as_tensor(indices).tolist()
            own = [rows.index(row) for row in chosen if row in rows]
            self.share = Share(adapter, [at for at, row in enumerate(chosen) if row in rows])
        self._map(lambda tensor: tensor[own])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.share:
            rows = [row * repeats + copy for row in self.share.rows for copy in range(repeats)]
            self.share = self.share._replace(rows=rows)
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def offload(self) -> None:
        """It stays on its device, being small beside the backbone's layers."""

    def prefetch(self) -> None:
        """Nothing was offloaded."""
