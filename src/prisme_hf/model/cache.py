"""The editor's state, as one extra layer of a transformers cache."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .errors import UnsupportedError
from .features import Features
from .memory import Memory
from .routers import Router
from .thinking import SHUT_BELOW, Editor, with_open_gate


class Tokens(NamedTuple):
    """Tokens as the backbone left them. All start [batch, positions]."""

    ids: Tensor
    features: Features
    attention_mask: Tensor | None = None  # not padding; by default all
    starts: Tensor | None = None  # the first of a packed text; by default none

    def in_full(self) -> tuple[Tensor, Features, Tensor, Tensor]:
        attention_mask = (
            torch.ones_like(self.ids, dtype=torch.bool)
            if self.attention_mask is None
            else self.attention_mask
        )
        return (
            self.ids,
            self.features,
            attention_mask,
            attention_mask & False if self.starts is None else self.starts,
        )


def _joined(pieces: list[Tokens]) -> list[Tensor]:
    parts = zip(*(piece.in_full() for piece in pieces), strict=True)
    return [torch.cat(each, 1) if len(each) > 1 else each[0] for each in parts]


class Share(NamedTuple):
    """One adapter's sequences of a batch that several share."""

    adapter: str
    sequences: list[int]


def batch_index(sequences: list[int]) -> slice | list[int]:
    """Of sorted sequences. A slice is far quicker than a list."""
    return (
        slice(sequences[0], sequences[-1] + 1)
        if sequences[-1] - sequences[0] < len(sequences)
        else sequences
    )


class EditorCache(DynamicLayer):
    """The `memory` of the tokens encoded so far, and the later ones, which wait.

    Tokens wait while the budget is 0, which therefore runs no editor code at all. The layer grows
    even inside a static cache: the editor runs outside the backbone's compiled graph, and a
    sliding window could not say how long the text may become.
    """

    is_compileable = True
    # Where the package is installed, `runtime/` sets this class, which runs the editor as an ONNX
    # graph. Without it, the editor runs in PyTorch.
    graph_memory: ClassVar[Any] = None
    may_trace = True  # whether an ONNX graph that is not yet stored is worth making
    _memory: Memory | None
    _in_graph: Any  # holds the memory instead, for as long as tokens come one at a time
    _is_one_text: bool | None

    def __init__(self, share: Share | None = None, memory: Memory | None = None) -> None:
        super().__init__()
        self.share = share
        self.is_initialized = True
        self._hold(memory, [])

    @classmethod
    def within(cls, cache: Cache, past_length: int, share: Share | None) -> "EditorCache":
        """The editor's layer of `cache`, which is added after the backbone's on first use."""
        ours = (layer for layer in reversed(cache.layers) if isinstance(layer, cls))
        layer = next((layer for layer in ours if layer.share == share), None)
        if layer is None:
            cache.layers.append(layer := cls(share))
        if (seen := layer.get_seq_length()) != past_length:
            raise UnsupportedError(
                f"this cache holds {past_length} tokens, but the editor has seen {seen}: "
                "fill it with the PRISME model itself, at any budget"
            )
        return layer

    @property
    def memory(self) -> Memory | None:
        return self._in_graph.memory() if self._in_graph else self._memory

    def postpone(self, tokens: Tokens) -> None:
        if self._in_graph:
            self._hold(self.memory, [])
        attention_mask = None if tokens.attention_mask is None else tokens.attention_mask.clone()
        # Copies, since a caller may write its next token into the same tensors.
        self._waiting.append(
            Tokens(tokens.ids.clone(), tokens.features, attention_mask, tokens.starts)
        )
        self._length += tokens.ids.shape[1]

    def remember(self, editor: Editor, head_weight: Tensor, *tokens: Tokens) -> Memory:
        """Encode the waiting tokens and these, and return the memory of the whole text."""
        memory = self.memory
        if new := [*self._waiting, *tokens]:
            ids, features, attention_mask, starts = _joined(new)
            memory = editor.encode_tokens(
                head_weight, ids, features, attention_mask, starts, memory
            )
            self._hold(memory, [])
        assert memory
        return memory

    def step(self, editor: Editor, head_weight: Tensor, tokens: Tokens) -> None:
        """Add one real token to each text."""
        if self.use_graph(editor, head_weight):
            self._in_graph.add(tokens.ids, tokens.features)
            self._length += 1
            return
        is_one_text = None if self._waiting else self._is_one_text
        self.remember(editor, head_weight, tokens)
        self._is_one_text = is_one_text

    def use_graph(self, editor: Editor, head_weight: Tensor) -> bool:
        """Hand the memory to the editor's graphs, if they can serve it here and now."""
        if self.graph_memory and self._memory and not self._waiting:
            self._in_graph = self.graph_memory.of(editor, head_weight, self._memory, self.may_trace)
            self._memory = None if self._in_graph else self._memory
        return bool(self._in_graph and self._in_graph.serves(editor))

    def think(
        self,
        hidden: Tensor,
        router: Router,
        budget: int,
        sequences: Sequence[int] | None = None,
        is_gated: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """h', [sequences, 1, d], and the actions, [sequences, 1], of each one's last token."""
        if self._waiting:  # the budget is 0
            return hidden, torch.zeros(len(hidden), 1, dtype=torch.long, device=hidden.device)
        sequences = range(len(hidden)) if sequences is None else sequences
        last = self._length - 1
        editor = router.editor
        is_in_graph = self._in_graph and self._in_graph.serves(editor)
        if is_in_graph and (
            done := self._in_graph.think(sequences, hidden, router, budget, is_gated)
        ):
            return done
        memory = self.memory
        assert memory
        positions = torch.full((len(sequences),), last, device=hidden.device)
        if hidden.is_cpu or len(memory.position_ids) > 1 or not self.is_one_text():
            at = positions.new_tensor(sequences), positions
            edited, actions = editor.think(memory, *at, hidden[:, 0], router, budget, is_gated)
        else:
            start = editor.begin(memory, 0 * positions, positions, hidden[:, 0])
            start = start if is_gated else with_open_gate(start)
            is_open = start.relevance > SHUT_BELOW
            edited, actions = editor.spend(memory, start, router, budget, is_active=is_open)
        return edited[:, None], actions[:, None]

    def is_one_text(self) -> bool:
        """Whether the first sequence is one text with no padding. A GPU is asked only once."""
        if self._is_one_text is None and (memory := self.memory):
            self._is_one_text = int(memory.position_ids[0, -1]) == memory.length - 1
        return bool(self._is_one_text)

    def _hold(self, memory: Memory | None, waiting: list[Tokens]) -> None:
        self._memory = memory
        self._waiting = waiting
        self._length = sum(each.ids.shape[1] for each in waiting) + (memory.length if memory else 0)
        self._in_graph = self._is_one_text = None

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        waiting = [Tokens(*map(change, _joined(self._waiting)))] if self._waiting else []
        self._hold(self.memory and self.memory.map(change), waiting)

    def __getstate__(self) -> dict[str, Any]:
        """A copy goes on by itself."""
        own = {"_memory": self.memory, "_waiting": list(self._waiting), "_in_graph": None}
        return vars(self) | own

    # What transformers asks of every layer.

    def reset(self) -> None:
        self._hold(None, [])

    def get_seq_length(self) -> int:
        return self._length

    def crop(self, tokens_to_remove: int) -> None:
        kept = max(0, self._length - abs(tokens_to_remove))
        memory = self.memory
        encoded = min(kept, memory.length if memory else 0)
        waiting = []
        if kept > encoded:
            waiting = [Tokens(*(part[:, : kept - encoded] for part in _joined(self._waiting)))]
        self._hold(
            memory.map(lambda part: part[:, :encoded]) if memory and encoded else None, waiting
        )

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.share:  # a beam's parent has the same prompt, and so the same adapter
            sequences = torch.tensor(self.share.sequences, device=beam_idx.device)
            beam_idx = torch.searchsorted(sequences, beam_idx[sequences].long())
        self._map(lambda tensor: tensor[beam_idx.to(tensor.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        own: Tensor | list[int] = indices
        if self.share:
            adapter, sequences = self.share
            chosen = torch.as_tensor(indices).tolist()
            own = [sequences.index(sequence) for sequence in chosen if sequence in sequences]
            self.share = Share(
                adapter, [at for at, sequence in enumerate(chosen) if sequence in sequences]
            )
        self._map(lambda tensor: tensor[own])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.share:
            sequences = [
                sequence * repeats + copy
                for sequence in self.share.sequences
                for copy in range(repeats)
            ]
            self.share = self.share._replace(sequences=sequences)
        self._map(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def offload(self) -> None:
        """It stays on its device, being small beside the backbone's layers."""

    def prefetch(self) -> None:
        """Nothing was offloaded."""
