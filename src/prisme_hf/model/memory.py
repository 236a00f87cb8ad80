"""What the editor remembers of a batch of texts: a few vectors for each token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

PADDING = -1  # the position of a token that is not there


@dataclass(frozen=True)
class Memory:
    """Every tensor starts [batch, columns]. An editor adds what else it needs in a subclass."""

    positions: Tensor  # each token's place in its own text

    @property
    def length(self) -> int:
        return self.positions.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*[change(part) for part in vars(self).values()])

    def followed_by(self, *later: Self) -> Self:
        parts = zip(*[vars(memory).values() for memory in (self, *later)], strict=True)
        return type(self)(*[torch.cat(pieces, 1) for pieces in parts])

    def without_gaps(self, rows: Tensor, columns: Tensor) -> tuple[Self, Tensor]:
        """Padding inside a text (a padded second turn) moved to its end, and the new `columns`."""
        if not has_gaps(self.positions):
            return self, columns
        order = (self.positions == PADDING).argsort(dim=1, stable=True)
        return self.map(lambda part: in_order(part, order)), order.argsort(1)[rows, columns]


def round_length(columns: int) -> int:
    """A CPU compiles each 16-bit product anew for each shape, so batches get few lengths."""
    return columns + -columns % 4


def has_gaps(positions: Tensor) -> bool:
    return bool(((positions[:, :-1] == PADDING) & (positions[:, 1:] > 0)).any())


def in_order(part: Tensor, order: Tensor) -> Tensor:
    """Each row of [batch, columns, ...] with its columns in that row's `order`."""
    return part[torch.arange(len(order), device=order.device)[:, None], order]


def window(part: Tensor, rows: Tensor, columns: Tensor, positions: Tensor, size: int) -> Tensor:
    """[..., size, x]: the vector at each (row, column), then the earlier ones; zeros before a text.

    `part` is [batch, columns, x], and `positions` has the places of the tokens asked about.
    """
    back = torch.arange(size, device=part.device)
    at = rows[..., None] * part.shape[1] + (columns[..., None] - back).clamp(min=0)
    return F.embedding(at, part.flatten(0, 1)) * (back <= positions[..., None])[..., None]


def text_positions(
    real: Tensor, starts: Tensor | None = None, earlier: Tensor | None = None
) -> Tensor:
    """Each token's position in its own text, counting on from the `earlier` positions."""
    count = real.cumsum(1) - 1
    if earlier is not None:
        last_real = (earlier != PADDING).cumsum(1).argmax(1, keepdim=True)
        count = count + earlier.gather(1, last_real) + 1
    if starts is not None:
        count = count - (count * (starts & real)).cummax(1).values
    return count.masked_fill(~real, PADDING)
