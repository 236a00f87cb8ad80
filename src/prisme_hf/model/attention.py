"""The bookkeeping of attention from some tokens over a memory.

Padding, packing and chunking end here: the editor sees one plain text for each token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import Memory

# Positions that no token can see are cut off, unless so many remain that copying would cost more.
_WORTH_CUTTING = 0.75
# With fewer tokens in a sequence, one wasteful product for all heads beats a product for each.
_WORTH_SPLITTING = 16


@dataclass(frozen=True)
class KeyValueMemory(Memory):
    keys: Tensor  # [batch, positions, heads * head size]
    values: Tensor  # [batch, positions, any]


class AttentionInputs(NamedTuple):
    """The text as some tokens see it. Tokens of one sequence share one copy of its memory."""

    keys: Tensor  # [sequences, positions, heads * head size]
    values: Tensor  # [sequences, positions, any]
    distance: Tensor  # [tokens, positions]: how far back each position lies
    visible: Tensor | None = None  # [tokens, 1, positions]; None if every position is
    # Each token's index in a [sequences, per_sequence] grid, unless the tokens fill it.
    cell: Tensor | None = None
    per_sequence: int = 1
    present: Tensor | None = None  # the sequences of the memory that are kept, unless all are

    @classmethod
    def of(cls, memory: KeyValueMemory, sequences: Tensor, positions: Tensor) -> "AttentionInputs":
        """For the tokens at (`sequences`, `positions`); `sequences` must be sorted."""
        keys = memory.keys
        values = memory.values
        is_alone = len(sequences) == 1 == len(keys)  # this case waits for no device
        if not is_alone and (end := int(positions.max()) + 1) < _WORTH_CUTTING * keys.shape[1]:
            keys = keys[:, :end]
            values = values[:, :end]
        distance = positions[:, None] - torch.arange(keys.shape[1], device=sequences.device)
        visible = (distance >= 0) & (distance <= memory.position_ids[sequences, positions, None])
        if is_alone:
            return cls(keys, values.to(keys.dtype), distance, visible[:, None])
        present, sequence, counts = sequences.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        if len(present) < len(keys):
            keys = keys.index_select(0, present)
            values = values.index_select(0, present)
        per_sequence = int(counts.max())
        cell = None
        if per_sequence * len(present) > len(sequences):
            firsts = counts.cumsum(0) - counts
            ranks = torch.arange(len(sequences), device=sequences.device) - firsts[sequence]
            cell = sequence * per_sequence + ranks
        values = values.to(keys.dtype).contiguous()
        return cls(
            keys.contiguous(), values, distance, visible[:, None], cell, per_sequence, present
        )

    def sequences_of(self, part: Tensor) -> Tensor:
        """Another part of the memory, cut as the keys are."""
        if self.present is None:  # nothing was cut, and in a graph even a whole slice is a copy
            return part
        part = part[:, : self.keys.shape[1]]
        return part if len(part) == len(self.keys) else part[self.present]

    def times(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, a, b] times each token's sequence of [sequences, b, c]."""
        if self.per_sequence == 1:
            return torch.bmm(vectors, matrices)
        products = torch.bmm(self._in_grid(vectors).flatten(1, 2), matrices)
        return self._by_token(products.view(len(matrices), self.per_sequence, vectors.shape[1], -1))

    def dot_keys(self, queries: Tensor) -> Tensor:
        """[tokens, heads, head size] to [tokens, heads, positions]."""
        heads = queries.shape[1]
        if self.per_sequence < _WORTH_SPLITTING:
            in_own_part = queries.mT.diag_embed(0, 1, 2)  # [tokens, heads, heads, head size]
            return self.times(in_own_part.flatten(2), self.keys.mT)
        keys = torch.unflatten(self.keys, -1, (heads, -1))
        return self._times_by_head(queries, keys.permute(0, 2, 3, 1))

    def fetch(self, weights: Tensor, values: Tensor) -> Tensor:
        """Each head's own part of [sequences, positions, heads * head size], as a weighted sum."""
        tokens, heads, _ = weights.shape
        if self.per_sequence < _WORTH_SPLITTING:
            every_part = self.times(weights, values).view(tokens, heads, heads, -1)
            return every_part.diagonal(0, 1, 2).mT.flatten(1)
        values = torch.unflatten(values, -1, (heads, -1))
        return self._times_by_head(weights, values.transpose(1, 2)).flatten(1)

    def masked(self, scores: Tensor, fill: float = 0) -> Tensor:
        """[tokens, any, positions], with `fill` in the positions that a token cannot see."""
        return scores if self.visible is None else scores.where(self.visible, fill)

    def _times_by_head(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, heads, b] times each token's sequence of [sequences, heads, b, c]."""
        return self._by_token((self._in_grid(vectors).transpose(1, 2) @ matrices).transpose(1, 2))

    def _in_grid(self, vectors: Tensor) -> Tensor:
        """[tokens, ...] to [sequences, per_sequence, ...]."""
        if self.cell is not None:
            cells = vectors.new_zeros(len(self.keys) * self.per_sequence, *vectors.shape[1:])
            vectors = cells.index_copy(0, self.cell, vectors)
        return torch.unflatten(vectors, 0, (-1, self.per_sequence))

    def _by_token(self, grid: Tensor) -> Tensor:
        cells = grid.flatten(0, 1)
        return cells if self.cell is None else cells.index_select(0, self.cell)
