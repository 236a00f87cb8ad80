"""How the tokens of a prompt match its question: the pointer's inputs. Nothing here is trained."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .heads import HEAD_SIZE, HEADS, attention_over_even
from .memory import at_positions

_QUESTION_TOKENS = 40  # its last
_BRIDGE_TOKENS = 48  # that may lead from the question's paragraph to another
_NEARBY = (-2, -1, 0, 1, 2)  # a token sees the matches at these offsets
_NEXT_TO = (-1, 0, 1)  # and the attention and the shapes at these
_WINDOWS = (3, 10)  # and the matches' means over so many tokens on either side
_HEADING_DECAY = 0.7  # for each token from the start of a line
_SHAPES = 3
_WORDING_BITS = 30
# The last of the pointer's inputs: attention, shapes and the question's wording.
TELLING_INPUTS = len(_NEXT_TO) * (2 * HEADS + _SHAPES) + _WORDING_BITS


class Prompts(NamedTuple):
    """Each starts [prompts, positions], and all but the last two are zero outside the prompt."""

    mask: Tensor
    words: Tensor  # hashes
    rarity: Tensor  # from 0, for a token of every training row, to 1
    is_blank: Tensor  # white space or a special token, with which no span starts or ends
    continues: Tensor  # a word that an earlier token began
    shapes: Tensor  # [..., 3]: whether it starts with a digit, a capital or punctuation
    asks: Tensor  # in the question: the last sentence, and that of the last question mark
    sentences: Tensor  # how many sentences follow a token's own
    lines: Tensor  # and how many lines
    components: Tensor  # [..., code size]: the principal ones of the backbone's states
    states: Tensor  # [..., taps, channels]: some of each tap's channels, as a unit vector
    heads: Tensor  # [..., channels]: the queries and keys of `BorrowedHeads`

    @property
    def is_text(self) -> Tensor:
        """What the question is about. The first token is left out: idle heads attend to it."""
        return self.mask & ~self.asks & (self.mask.cumsum(1) > 1)


def input_size(taps: int) -> int:
    matches = 4 + 2 * taps
    traits, coverages, second_hop = 5, 18, 6
    nearby = len(_NEARBY) * (matches + traits) + 2 * len(_WINDOWS) * matches
    return nearby + coverages + second_hop + TELLING_INPUTS


def matched(prompts: Prompts, last: Tensor) -> Tensor:
    """[prompts, positions, `input_size`]. `last` is each prompt's last position.

    Tokens match by their words, and by the cosine of their states, which finds other wordings.
    They are also compared with the last token, whose state is about to write the answer.
    """
    asks = prompts.asks
    ranks, places = _largest(asks * prompts.mask.cumsum(1), _QUESTION_TOKENS)  # newest first
    importance = prompts.rarity.gather(1, places) * (ranks > 0)  # [prompts, question]

    # These are [prompts, positions, question].
    is_compared = ((prompts.mask & ~asks)[..., None] & (ranks > 0)[:, None]).float()
    same = _alike(prompts.words, places) * is_compared
    pairs = same * F.pad(same, (0, 1, 1, 0))[:, :-1, 1:]  # whose words before match too
    rare = same * importance[:, None]
    unique = rare / same.sum(1, keepdim=True).clamp(min=1)
    taps = prompts.states.unbind(2)
    cosines = [(tap @ at_positions(tap, places).mT).relu() * is_compared for tap in taps]

    best = [each.amax(2) for each in (same, pairs, rare, unique, *cosines)]
    like_the_last = [(t * at_positions(t, last[:, None])).sum(-1) * prompts.mask for t in taps]
    matches = torch.stack(best + like_the_last, -1)
    traits = (asks, prompts.rarity, prompts.continues, prompts.is_blank, prompts.mask)
    own = torch.cat([matches, torch.stack([each.float() for each in traits], -1)], -1)

    kinds = torch.stack([same, cosines[0] ** 3, cosines[(len(taps) - 1) // 2] ** 3], 2)
    by_sentence = _coverage(kinds, prompts.sentences, importance)
    by_line = _coverage(kinds, prompts.lines, importance)
    second_hop = _second_hop(prompts, best[0] + asks, by_sentence[..., 0], by_line[..., 0])
    nearby = [shifted(own, by) for by in _NEARBY] + _window_means(matches)
    looks = torch.cat([_attention(prompts, places, ranks > 0), prompts.shapes], -1)
    telling = [shifted(looks, by) for by in _NEXT_TO]
    telling.append(_wording(prompts, places, ranks > 0).expand(-1, looks.shape[1], -1))
    return torch.cat([*nearby, by_sentence, by_line, second_hop, *telling], -1)


def _wording(prompts: Prompts, places: Tensor, is_asking: Tensor) -> Tensor:
    """A bag of the question's common words, such as `when` and `born`: [prompts, 1, bits].

    They tell what kind of answer is wanted. The bits of a word's hash are its random vector.
    """
    bits = places.new_tensor([2**bit for bit in range(_WORDING_BITS)])
    vectors = ((prompts.words.gather(1, places)[..., None] & bits) > 0).float() * 2 - 1
    commonness = (1 - prompts.rarity.gather(1, places)) * is_asking
    return (commonness[..., None] * vectors).sum(1, keepdim=True)


def _attention(prompts: Prompts, places: Tensor, is_asking: Tensor) -> Tensor:
    """What each token gets from the question's last, and from all of it: [..., 2 * heads].

    `places` and `is_asking` are [prompts, question], newest first.
    """
    queries, keys = prompts.heads.chunk(2, -1)
    queries, keys = (
        torch.unflatten(each, -1, (HEADS, HEAD_SIZE)).transpose(1, 2)
        for each in (at_positions(queries, places), keys)
    )
    weights = attention_over_even(queries, keys, prompts.is_text) * is_asking[:, None, :, None]
    mean = weights.sum(2) / is_asking.sum(1).clamp(min=1)[:, None, None]
    return torch.cat([weights[:, :, 0], mean], 1).mT.log1p()


def _coverage(found: Tensor, groups: Tensor, importance: Tensor) -> Tensor:
    """How much of the question each token's group has: [prompts, positions, 3 * kinds].

    `found` is [prompts, positions, kinds, question]. The measures are the group's share over the
    best group's, the share itself, and its share of what few other groups have.
    """
    by_group = _sums_by_group(found.flatten(2), groups).clamp(max=1).view_as(found)
    importance = (importance / (importance.sum(1, keepdim=True) + 0.1))[:, None, None]
    share = (by_group * importance).sum(-1)
    telling = (by_group * (importance / (by_group.sum(1, keepdim=True) + 0.1))).sum(-1)
    return at_positions(torch.cat([_over_the_best(share), share, telling], -1), groups)


def _second_hop(prompts: Prompts, is_asked: Tensor, sentence: Tensor, line: Tensor) -> Tensor:
    """Which lines are about a rare word from the line that the question is about: [..., 6].

    A retrieved paragraph is a line, and starts with its subject. `sentence` and `line` are each
    token's coverage of the question.
    """
    lines = prompts.lines
    sizes = _sums_by_group(prompts.mask[..., None].float(), lines)
    before = at_positions(sizes.sum(1, keepdim=True) - sizes.cumsum(1), lines)[..., 0]
    heading = _HEADING_DECAY ** (prompts.mask.cumsum(1) - 1 - before).clamp(0, 40) * prompts.rarity

    def in_heading(values: Tensor) -> Tensor:
        sums = _sums_by_group(torch.stack([values * heading, heading], -1), lines)
        return at_positions(sums[..., :1] / (sums[..., 1:] + 0.1), lines)[..., 0]

    named = in_heading(is_asked)
    leads = named.maximum(line) ** 2 * (1 + sentence) / 2 * (1 - is_asked) * prompts.rarity
    # Ranked by whole numbers, so that neither padding nor rounding changes the choice.
    ranks = ((1024 * leads).long() * 2**24 + prompts.mask.cumsum(1)) * prompts.mask
    ranks, places = _largest(ranks, _BRIDGE_TOKENS)
    is_link = _alike(prompts.words, places) & ~_alike(lines, places)
    linked = (is_link * (leads.gather(1, places) * (ranks > 0))[:, None]).amax(2, keepdim=True)
    about = in_heading(linked[..., 0])[..., None]
    in_sentence = at_positions(_sums_by_group(linked, prompts.sentences), prompts.sentences).log1p()
    own = [torch.stack([heading, named], -1), linked, in_sentence]
    return torch.cat([*own, about, _over_the_best(about)], -1)


def _window_means(values: Tensor) -> list[Tensor]:
    """Of [prompts, positions, x]: over the tokens before each, and over those after it."""
    reach = max(_WINDOWS) + 1
    sums = F.pad(values, (0, 0, reach, reach)).cumsum(1)

    def up_to(offset: int) -> Tensor:
        return sums[:, reach + offset : reach + offset + values.shape[1]]

    before = [(up_to(-1) - up_to(-1 - size)) / size for size in _WINDOWS]
    return before + [(up_to(size) - up_to(0)) / size for size in _WINDOWS]


def _largest(ranks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest of each prompt, and their positions; 0 where it has too few."""
    largest, places = F.pad(ranks, (0, count)).topk(count)
    return largest, places * (largest > 0)


def _alike(values: Tensor, places: Tensor) -> Tensor:
    """Whether each of [prompts, positions] equals the one at each of [prompts, places]."""
    return values[..., None] == values.gather(1, places)[:, None]


def _over_the_best(values: Tensor) -> Tensor:
    return values / (values.amax(1, keepdim=True) + 0.01)


def _sums_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """[prompts, positions, x] to [prompts, groups, x], with as many groups as positions."""
    return torch.zeros_like(values).scatter_add(1, groups[..., None].expand_as(values), values)


def shifted(values: Tensor, by: int) -> Tensor:
    """Of [prompts, positions, x]: each token gets the value of the one `by` places before it."""
    reach = abs(by)
    return F.pad(values, (0, 0, reach, reach))[:, reach - by : reach - by + values.shape[1]]
