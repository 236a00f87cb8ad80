"""How the tokens of a prompt match its question. Nothing here is trained."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

WINDOWS = (3, 10)  # matches are averaged over so many tokens on either side
COVERAGES = 3 * 2 * 3  # measures, of sentences and of lines, by kinds of match


class Prompts(NamedTuple):
    """Each starts [prompts, positions], and is zero outside the prompt."""

    mask: Tensor
    words: Tensor  # hashes
    rarity: Tensor  # from 0, for a token of every training row, to 1
    is_blank: Tensor  # white space or a special token, with which no span starts or ends
    continues: Tensor  # a word that an earlier token began
    is_question_mark: Tensor
    sentences: Tensor  # how many sentences follow a token's own
    lines: Tensor  # and how many lines
    components: Tensor  # [..., code size]: the principal ones of the backbone's states
    states: Tensor  # [..., taps, channels]: some of each tap's channels, as a unit vector


class Question(NamedTuple):
    """The tokens that are likeliest to be part of it, the later of equals first."""

    places: Tensor  # [prompts, question]
    weights: Tensor  # [prompts, question], from 0 to 1


def compared(prompts: Prompts, question: Question, last: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's matches, [..., 4 + 2 taps], and how much its sentence and its line cover.

    Tokens match by their words, and by the cosine of their states, which finds other wordings.
    They are also compared with the `last`, whose state is about to write the answer.
    """
    places, weights = question

    def alike(values: Tensor) -> Tensor:
        return values[..., None] == values.gather(1, places)[:, None]

    # These are [prompts, positions, question]. No sentence is compared with itself.
    is_compared = prompts.mask[..., None] & ~alike(prompts.sentences)
    same = (alike(prompts.words) & is_compared).to(weights.dtype)
    pairs = same * F.pad(same, (-1, 1, 1, -1))  # whose words before match too
    taps = prompts.states.unbind(2)
    cosines = [(tap @ at(tap, places).mT).relu() * is_compared for tap in taps]
    importance = weights * prompts.rarity.gather(1, places)
    rare = same * importance[:, None]

    matches = [(each * weights[:, None]).amax(2) for each in (same, pairs, *cosines)]
    matches += [rare.amax(2), (rare / same.sum(1, keepdim=True).clamp(min=1)).amax(2)]
    matches += [(tap @ at(tap, last[:, None]).mT)[..., 0] for tap in taps]
    kinds = (same, cosines[0] ** 3, cosines[(len(taps) - 1) // 2] ** 3)
    groupings = (prompts.sentences, prompts.lines)
    coverage = [_coverage(kind, groups, importance) for kind in kinds for groups in groupings]
    return torch.stack(matches, -1), torch.cat(coverage, -1)


def _coverage(found: Tensor, groups: Tensor, importance: Tensor) -> Tensor:
    """The share of the question that each token's group has, in three measures."""
    by_group = sums_by_group(found, groups).clamp(max=1)
    telling = by_group / (by_group.sum(1, keepdim=True) + 0.1)  # what few other groups have
    importance = importance / (importance.sum(1, keepdim=True) + 0.1)
    share, telling_share = (each @ importance[..., None] for each in (by_group, telling))
    relative = share / (share.amax(1, keepdim=True) + 0.01)
    return at(torch.cat([share, telling_share, relative], -1), groups)


def window_means(values: Tensor) -> list[Tensor]:
    """Of [prompts, positions, x]: over the tokens before each, and over those after it."""
    reach = max(WINDOWS) + 1
    sums = F.pad(values, (0, 0, reach, reach)).cumsum(1)

    def up_to(offset: int) -> Tensor:
        return sums[:, reach + offset : reach + offset + values.shape[1]]

    before = [(up_to(-1) - up_to(-1 - size)) / size for size in WINDOWS]
    return before + [(up_to(size) - up_to(0)) / size for size in WINDOWS]


def sums_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """[prompts, positions, x] to [prompts, groups, x], with as many groups as positions."""
    return torch.zeros_like(values).scatter_add(1, groups[..., None].expand_as(values), values)


def shifted(values: Tensor, by: int) -> Tensor:
    """Of [prompts, positions, x]: each token gets the value of the one `by` places before it."""
    return F.pad(values, (0, 0, 2, 2))[:, 2 - by : 2 - by + values.shape[1]]


def at(values: Tensor, places: Tensor) -> Tensor:
    """[prompts, positions, x] at [prompts, places]."""
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[2]))
