"""What the editor remembers of a text, and the bookkeeping of looking into it.

Padding, packing and chunking end here: the editor sees one plain text per token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .workspace import EPSILON

PADDING = -1  # the position of a token that is not there


class Memory(NamedTuple):
    keys: Tensor  # [batch, columns, heads * head size]
    # [batch, columns, w + 1]: the note, then its token's position in its own text. Always
    # float32, which counts exactly.
    notes: Tensor

    def window(self, rows: Tensor, columns: Tensor, size: int) -> Tensor:
        """[tokens, size, w]: each token's note, then the earlier ones; zeros before the start."""
        back = torch.arange(size, device=rows.device)
        at = rows[:, None] * self.notes.shape[1] + (columns[:, None] - back).clamp(min=0)
        notes = F.embedding(at, self.notes.flatten(0, 1))
        return notes[..., :-1] * (back <= notes[:, :1, -1])[..., None]

    def without_gaps(self, rows: Tensor, columns: Tensor) -> tuple["Memory", Tensor]:
        """Padding inside a text (a padded second turn) moved to its end, and the new `columns`."""
        positions = self.notes[..., -1]
        if not ((positions[:, :-1] == PADDING) & (positions[:, 1:] > 0)).any():
            return self, columns
        order = (positions == PADDING).argsort(dim=1, stable=True)
        closed = Memory(*(part.take_along_dim(order[..., None], 1) for part in self))
        return closed, order.argsort(1)[rows, columns]


def text_positions(real: Tensor, starts: Tensor | None, earlier: Tensor | None) -> Tensor:
    """Each token's position in its own text, counting on from the `earlier` positions."""
    count = real.cumsum(1) - 1
    if earlier is not None:
        last_real = (earlier != PADDING).cumsum(1).argmax(1, keepdim=True)
        count = count + earlier.gather(1, last_real).long() + 1
    if starts is not None:
        count = count - (count * (starts & real)).cummax(1).values
    return count.masked_fill(~real, PADDING)


class Sight(NamedTuple):
    """The text as some tokens see it. Tokens of one row share one copy of its memory."""

    keys: Tensor  # [rows, columns, heads * head size]
    notes: Tensor  # [rows, columns, w]
    unit_notes: Tensor
    distance: Tensor  # [tokens, columns]: how far back each column lies
    visible: Tensor  # [tokens, columns]
    cell: Tensor | None = None  # each token's place in a [rows, per_row] grid, unless they fill it
    per_row: int = 1

    @classmethod
    def of(cls, memory: Memory, rows: Tensor, columns: Tensor) -> "Sight":
        """`rows` must be sorted."""
        keys, notes = memory
        if (end := int(columns.max()) + 1) < 0.75 * keys.shape[
            1
        ]:  # or cutting costs more than it saves
            keys, notes = keys[:, :end], notes[:, :end]
        distance = columns[:, None] - torch.arange(keys.shape[1], device=rows.device)
        visible = (distance >= 0) & (distance <= memory.notes[rows, columns, -1:])
        present, row, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        if len(present) < len(keys):
            keys, notes = keys.index_select(0, present), notes.index_select(0, present)
        per_row, cell = int(counts.max()), None
        if per_row * len(present) > len(rows):
            firsts = counts.cumsum(0) - counts
            cell = row * per_row + torch.arange(len(rows), device=rows.device) - firsts[row]
        notes = notes[..., :-1].to(keys.dtype).contiguous()
        unit_notes = F.normalize(notes, dim=-1, eps=EPSILON)
        return cls(keys.contiguous(), notes, unit_notes, distance, visible, cell, per_row)

    def times(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[tokens, a, b] times each token's row of [rows, b, c]."""
        if self.cell is not None:
            grid = vectors.new_zeros(len(matrices) * self.per_row, *vectors.shape[1:])
            vectors = grid.index_copy(0, self.cell, vectors)
        products = torch.bmm(vectors.reshape(len(matrices), -1, vectors.shape[2]), matrices)
        products = products.view(*vectors.shape[:2], -1)
        return products if self.cell is None else products.index_select(0, self.cell)


def shifted(scores: Tensor, window: int, later: bool) -> Tensor:
    """[..., columns] to [..., window, columns]: copies moved 0 to window - 1 columns.

    Moved `later`, the copies come in reverse order, which saves a flip.
    """
    padding = (window - 1, 0) if later else (0, window - 1)
    return F.pad(scores, padding).unfold(-1, window, 1).mT
