"""The two ways in which marks travel, in time and memory linear in the text.

Both take tensors of [tokens, positions, ...], with one text for each thinking token. Its positions
are those of the marked tokens alone, newest first, and their number is a multiple of `CHUNK`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

CHUNK = 16
NEAR_LINKS = 4  # each carries a quarter of a mark: two from later tokens, and two from earlier ones
_FAINTEST = -30  # in nats; fainter links breed denormal numbers, on which a CPU is slow
_SHARPNESS = 2  # of the smooth maximum over mentions
_LARGEST_VALUE = 4  # in that maximum, so that a sum less one of its terms stays exact
_KEY_RANGE = 2**40
_KEY_BASE = 1_000_003


class Near(NamedTuple):
    """Links within a statement: each is the product of the forget gates between its two ends.

    This is a gated linear recurrence in each direction, computed in chunks.
    """

    within: Tensor  # between the positions of a chunk: [tokens, links, chunks, to, from]
    leave: Tensor  # from a position out of its chunk: [tokens, links, chunks, 1, from]
    across: Tensor  # over the chunks between two others: [tokens, links, to, from]
    enter: Tensor  # from the edge of a chunk to a position: [tokens, links, chunks, to, 1]

    @classmethod
    def of(cls, forget: Tensor) -> "Near":
        """`forget` is the gates' logarithms, [tokens, positions, links]."""
        gates = torch.unflatten(forget.mT.float(), -1, (-1, CHUNK))
        through = gates.cumsum(-1)
        totals = through[..., -1]
        from_start = (through - gates).clamp(min=_FAINTEST).exp()
        to_end = (totals[..., None] - through).clamp(min=_FAINTEST).exp()
        within = _products_between(gates)
        across = _products_between(totals)
        parts = (
            _by_direction(within, within.mT),
            _by_direction(to_end, from_start)[..., None, :],
            _by_direction(across, across.mT),
            _by_direction(from_start, to_end)[..., None],
        )
        return cls(*(part.to(forget.dtype) for part in parts))

    def __call__(self, values: Tensor) -> Tensor:
        """What each position receives of the others' `values`, [tokens, positions, channels]."""
        tokens, _, channels = values.shape
        by_link = values.view(tokens, -1, CHUNK, NEAR_LINKS, channels // NEAR_LINKS)
        by_link = by_link.permute(0, 3, 1, 2, 4).contiguous()  # [tokens, links, chunks, CHUNK, c]
        carried = self.across @ (self.leave @ by_link)[..., 0, :]
        received = torch.addcmul(self.within @ by_link, self.enter, carried[..., None, :])
        return received.permute(0, 2, 3, 1, 4).reshape(values.shape)


def _products_between(gates: Tensor) -> Tensor:
    """[..., n] logarithms to [..., to, from]: the product strictly between, where from < to."""
    index = torch.arange(gates.shape[-1], device=gates.device)
    apart = index[:, None] - index
    # Each range is summed by itself, since a difference of two long sums would lose digits.
    sums = (F.pad(gates, (1, 0))[..., :-1, None] * (apart > 1)).cumsum(-2)
    return sums.clamp(min=_FAINTEST).exp() * (apart > 0)


def _by_direction(from_later: Tensor, from_earlier: Tensor) -> Tensor:
    half = NEAR_LINKS // 2
    return torch.cat([from_later[:, :half], from_earlier[:, half:]], 1)


class Mentions(NamedTuple):
    """Links between the mentions of a word or a phrase.

    The texts are laid end to end, so an index counts up to n = tokens x positions.
    """

    previous: Tensor  # [n]: the index of the word's previous mention, or n if it has none
    next: Tensor  # [n]
    groups: Tensor  # [kinds, n]: an index that the positions with one key share
    weights: Tensor  # [n, 1]

    @classmethod
    def of(cls, keys: Tensor, weights: Tensor) -> "Mentions":
        """`keys` is [kinds, tokens, positions], words first. A key of 0 is a mention of nothing."""
        _, tokens, length = keys.shape
        index = torch.arange(length, device=keys.device)
        keys = keys.where(keys > 0, -1 - index)
        # Sorting by (key, position) puts each group together, from its latest mention back.
        order = (keys * length + index).argsort(-1)
        in_order = keys.gather(-1, order)
        is_repeat = in_order[..., 1:] == in_order[..., :-1]
        offsets = length * torch.arange(tokens, device=keys.device)[:, None]
        groups = F.pad((~is_repeat).long().cumsum(-1), (1, 0)) + offsets
        none = tokens * length
        mentions = order[0] + offsets
        previous = F.pad(mentions[:, 1:], (0, 1)).where(F.pad(is_repeat[0], (0, 1)), none)
        following = F.pad(mentions[:, :-1], (1, 0)).where(F.pad(is_repeat[0], (1, 0)), none)
        return cls(
            previous.scatter(-1, order[0], previous).flatten(),
            following.scatter(-1, order[0], following).flatten(),
            groups.scatter(-1, order, groups).flatten(1),
            weights.reshape(-1, 1).float(),
        )

    def adjacent(self, values: Tensor, mention: Tensor) -> Tensor:
        """`values`, [n, channels], at each position's `previous` or `next` mention."""
        return F.pad(values * self.weights, (0, 0, 0, 1)).index_select(0, mention)

    def mean(self, values: Tensor, kind: int) -> Tensor:
        """Over the other mentions."""
        count = self._sum_of_others(self.weights, kind).clamp(min=1)
        return self._sum_of_others(values * self.weights, kind) / count

    def strongest(self, values: Tensor, kind: int) -> Tensor:
        """A smooth maximum of 0 and the other mentions, in which many do not dilute one."""
        terms = (_SHARPNESS * values.clamp(max=_LARGEST_VALUE)).exp() * self.weights
        return self._sum_of_others(terms, kind).clamp(min=0).log1p() / _SHARPNESS

    def _sum_of_others(self, values: Tensor, kind: int) -> Tensor:
        group = self.groups[kind]
        return torch.zeros_like(values).index_add(0, group, values).index_select(0, group) - values


def phrase_keys(words: list[Tensor]) -> list[Tensor]:
    """A key for the last word, for the last two, and so on. `words` starts with the last."""
    keys = words[:1]
    for word in words[1:]:
        keys.append(((keys[-1] * _KEY_BASE + word) % _KEY_RANGE + 1) * (word > 0))
    return keys
