"""The bookkeeping of looking into a memory.

Padding, packing and chunking end here: the editor sees one plain text for each token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import Memory

# Columns that no token can see are cut off, unless so many remain that copying would cost more.
_WORTH_CUTTING = 0.75
# With fewer tokens in a row, one wasteful product for all heads beats a product for each.
_WORTH_SPLITTING = 16


@dataclass(frozen=True)
class Notes(Memory):
    keys: Tensor  # by which a look finds a token: [..., heads * head size]
    notes: Tensor  # what it fetches from there


class AttentionInputs(NamedTuple):
    """The text as some tokens see it. Tokens of one row share one copy of its memory."""

    keys: Tensor  # [rows, columns, heads * head size]
    notes: Tensor  # [rows, columns, any]
    distance: Tensor  # [tokens, columns]: how far back each column lies
    visible: Tensor | None = None  # [tokens, 1, columns]; None if every column is
    cell: Tensor | None = None  # each token's place in a [rows, per_row] grid, unless they fill it
    per_row: int = 1
    present: Tensor | None = None  # the rows of the memory that are kept, unless all are

    @classmethod
    def of(cls, memory: Notes, rows: Tensor, columns: Tensor) -> "AttentionInputs":
        """For the tokens at (`rows`, `columns`); `rows` must be sorted."""
        keys = memory.keys
        notes = memory.notes
        is_alone = len(rows) == 1 == len(keys)  # which needs no value to be read from a device
        if not is_alone and (end := int(columns.max()) + 1) < _WORTH_CUTTING * keys.shape[1]:
            keys = keys[:, :end]
            notes = notes[:, :end]
        distance = columns[:, None] - torch.arange(keys.shape[1], device=rows.device)
        visible = (distance >= 0) & (distance <= memory.positions[rows, columns, None])
        if is_alone:
            return cls(keys, notes.to(keys.dtype), distance, visible[:, None])
        present, row, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        if len(present) < len(keys):
            keys = keys.index_select(0, present)
            notes = notes.index_select(0, present)
        per_row = int(counts.max())
        cell = None
        if per_row * len(present) > len(rows):
            firsts = counts.cumsum(0) - counts
            cell = row * per_row + torch.arange(len(rows), device=rows.device) - firsts[row]
        notes = notes.to(keys.dtype).contiguous()
        return cls(keys.contiguous(), notes, distance, visible[:, None], cell, per_row, present)

    def rows_of(self, part: Tensor) -> Tensor:
        """Another part of the memory, cut as the keys are."""
        if self.present is None:  # nothing was cut, and in a graph even a whole slice is a copy
            return part
        part = part[:, : self.keys.shape[1]]
        return part if len(part) == len(self.keys) else part[self.present]

    def times(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, a, b] times each token's row of [rows, b, c]."""
        if self.per_row == 1:
            return torch.bmm(vectors, matrices)
        products = torch.bmm(self._in_grid(vectors).flatten(1, 2), matrices)
        return self._by_token(products.view(len(matrices), self.per_row, vectors.shape[1], -1))

    def dot_keys(self, queries: Tensor) -> Tensor:
        """[tokens, heads, head size] to [tokens, heads, columns]."""
        heads = queries.shape[1]
        if self.per_row < _WORTH_SPLITTING:
            in_own_part = queries.mT.diag_embed(0, 1, 2)  # [tokens, heads, heads, head size]
            return self.times(in_own_part.flatten(2), self.keys.mT)
        keys = torch.unflatten(self.keys, -1, (heads, -1))
        return self._times_by_head(queries, keys.permute(0, 2, 3, 1))

    def fetch(self, weights: Tensor, values: Tensor) -> Tensor:
        """Each head's own part of [rows, columns, heads * head size], as a weighted sum."""
        tokens, heads, _ = weights.shape
        if self.per_row < _WORTH_SPLITTING:
            every_part = self.times(weights, values).view(tokens, heads, heads, -1)
            return every_part.diagonal(0, 1, 2).mT.flatten(1)
        values = torch.unflatten(values, -1, (heads, -1))
        return self._times_by_head(weights, values.transpose(1, 2)).flatten(1)

    def masked(self, scores: Tensor, fill: float = 0) -> Tensor:
        """[tokens, any, columns], with `fill` in the columns that a token cannot see."""
        return scores if self.visible is None else scores.where(self.visible, fill)

    def _times_by_head(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, heads, b] times each token's row of [rows, heads, b, c]."""
        return self._by_token((self._in_grid(vectors).transpose(1, 2) @ matrices).transpose(1, 2))

    def _in_grid(self, vectors: Tensor) -> Tensor:
        """[tokens, ...] to [rows, per_row, ...]."""
        if self.cell is not None:
            cells = vectors.new_zeros(len(self.keys) * self.per_row, *vectors.shape[1:])
            vectors = cells.index_copy(0, self.cell, vectors)
        return torch.unflatten(vectors, 0, (-1, self.per_row))

    def _by_token(self, grid: Tensor) -> Tensor:
        cells = grid.flatten(0, 1)
        return cells if self.cell is None else cells.index_select(0, self.cell)
