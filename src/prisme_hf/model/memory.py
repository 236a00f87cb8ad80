"""What the editor remembers of a batch of texts: a few vectors for each token.

A token is addressed by (sequence, position), its indices in the padded batch. Its `position_ids`
entry is its place in its own text, which differs under padding and packing.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

PADDING = -1  # the position id of a padding token


@dataclass(frozen=True)
class Memory:
    """Every tensor starts [batch, positions]. An editor adds what else it needs in a subclass."""

    position_ids: Tensor  # each token's place in its own text

    @property
    def length(self) -> int:
        return self.position_ids.shape[1]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*[change(part) for part in vars(self).values()])

    def followed_by(self, *later: Self) -> Self:
        parts = zip(*[vars(memory).values() for memory in (self, *later)], strict=True)
        return type(self)(*[torch.cat(pieces, 1) for pieces in parts])

    def without_gaps(self, sequences: Tensor, positions: Tensor) -> tuple[Self, Tensor]:
        """Move padding from inside a text (a padded second turn) to its end; `positions` too."""
        if not has_gaps(self.position_ids):
            return self, positions
        order = (self.position_ids == PADDING).argsort(dim=1, stable=True)
        moved = order.argsort(1)[sequences, positions]
        return self.map(lambda part: at_positions(part, order)), moved


def round_length(length: int) -> int:
    """A CPU compiles each 16-bit product anew for each shape, so batches get few lengths."""
    return length + -length % 4


def has_gaps(position_ids: Tensor) -> bool:
    return bool(((position_ids[:, :-1] == PADDING) & (position_ids[:, 1:] > 0)).any())


def at_positions(part: Tensor, positions: Tensor) -> Tensor:
    """Each sequence of [batch, length, ...] at its own `positions`, [batch, n]."""
    return part[torch.arange(len(positions), device=positions.device)[:, None], positions]


def window(
    part: Tensor, sequences: Tensor, positions: Tensor, position_ids: Tensor, size: int
) -> Tensor:
    """The vector at each (sequence, position), and then the earlier ones: [..., size, x].

    `part` is [batch, positions, x]. `position_ids` are those of the tokens asked about, so that
    what lies before the start of a text comes back as zeros.
    """
    back = torch.arange(size, device=part.device)
    at = sequences[..., None] * part.shape[1] + (positions[..., None] - back).clamp(min=0)
    return F.embedding(at, part.flatten(0, 1)) * (back <= position_ids[..., None])[..., None]


def position_ids_of(
    attention_mask: Tensor, starts: Tensor | None = None, earlier: Tensor | None = None
) -> Tensor:
    """[batch, positions], counting on from the `earlier` ids. `starts` marks packed texts."""
    count = attention_mask.cumsum(1) - 1
    if earlier is not None:
        last_real = (earlier != PADDING).cumsum(1).argmax(1, keepdim=True)
        count = count + earlier.gather(1, last_real) + 1
    if starts is not None:
        count = count - (count * (starts & attention_mask)).cummax(1).values
    return count.masked_fill(~attention_mask, PADDING)
