"""The bookkeeping of looking into a memory.

Padding, packing and chunking end here: the editor sees one plain text for each token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .memory import Memory

# Columns that no token can see are cut off, unless so many remain that copying would cost more.
_WORTH_CUTTING = 0.75


class AttentionInputs(NamedTuple):
    """The text as some tokens see it. Tokens of one row share one copy of its memory."""

    keys: Tensor  # [rows, columns, heads * head size]
    notes: Tensor  # [rows, columns, any]
    distance: Tensor  # [tokens, columns]: how far back each column lies
    visible: Tensor | None = None  # [tokens, 1, columns]; None if every column is
    cell: Tensor | None = None  # each token's place in a [rows, per_row] grid, unless they fill it
    per_row: int = 1

    @classmethod
    def of(cls, memory: Memory, rows: Tensor, columns: Tensor) -> "AttentionInputs":
        """For the tokens at (`rows`, `columns`); `rows` must be sorted."""
        keys = memory.keys
        notes = memory.notes
        if (end := int(columns.max()) + 1) < _WORTH_CUTTING * keys.shape[1]:
            keys = keys[:, :end]
            notes = notes[:, :end]
        distance = columns[:, None] - torch.arange(keys.shape[1], device=rows.device)
        visible = (distance >= 0) & (distance <= memory.positions[rows, columns, None])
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
        return cls(keys.contiguous(), notes, distance, visible[:, None], cell, per_row)

    def times(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, a, b] times each token's row of [rows, b, c]."""
        if self.per_row == 1:
            return torch.bmm(vectors, matrices)
        if self.cell is not None:
            grid = vectors.new_zeros(len(matrices) * self.per_row, *vectors.shape[1:])
            vectors = grid.index_copy(0, self.cell, vectors)
        products = torch.bmm(vectors.reshape(len(matrices), -1, vectors.shape[2]), matrices)
        products = products.view(*vectors.shape[:2], -1)
        return products if self.cell is None else products.index_select(0, self.cell)

    def masked(self, scores: Tensor, fill: float = 0) -> Tensor:
        """[tokens, any, columns], with `fill` in the columns that a token cannot see."""
        return scores if self.visible is None else scores.where(self.visible, fill)


def shifted(scores: Tensor, window: int, later: bool) -> Tensor:
    """[..., columns] to [..., window, columns]: copies moved 0 to window - 1 columns.

    Moved `later`, the copies come in reverse order, which saves a flip.
    """
    padding = (window - 1, 0) if later else (0, window - 1)
    return F.pad(scores, padding).unfold(-1, window, 1).mT
