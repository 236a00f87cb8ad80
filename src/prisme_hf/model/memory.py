"""What the editor remembers of a batch of texts: a key and a note for each token."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

PADDING = -1  # the position of a token that is not there


class Memory(NamedTuple):
    keys: Tensor  # k: [batch, columns, heads * head size]
    notes: Tensor  # m: [batch, columns, w], in float32
    positions: Tensor  # [batch, columns]: each token's place in its own text

    def window(self, rows: Tensor, columns: Tensor, size: int) -> Tensor:
        """[tokens, size, w]: each token's note, then the earlier ones; zeros before the start."""
        back = torch.arange(size, device=rows.device)
        at = rows[:, None] * self.notes.shape[1] + (columns[:, None] - back).clamp(min=0)
        in_text = back <= self.positions[rows, columns, None]
        return F.embedding(at, self.notes.flatten(0, 1)) * in_text[..., None]

    def without_gaps(self, rows: Tensor, columns: Tensor) -> tuple["Memory", Tensor]:
        """Padding inside a text (a padded second turn) moved to its end, and the new `columns`."""
        is_padding = self.positions == PADDING
        if not (is_padding[:, :-1] & (self.positions[:, 1:] > 0)).any():
            return self, columns
        order = is_padding.argsort(dim=1, stable=True)
        every_row = torch.arange(len(order), device=order.device)[:, None]
        return Memory(*(part[every_row, order] for part in self)), order.argsort(1)[rows, columns]


def text_positions(real: Tensor, starts: Tensor | None, earlier: Tensor | None) -> Tensor:
    """Each token's position in its own text, counting on from the `earlier` positions."""
    count = real.cumsum(1) - 1
    if earlier is not None:
        last_real = (earlier != PADDING).cumsum(1).argmax(1, keepdim=True)
        count = count + earlier.gather(1, last_real) + 1
    if starts is not None:
        count = count - (count * (starts & real)).cummax(1).values
    return count.masked_fill(~real, PADDING)
