"""Reading prompts: a shared opening only once, and the rest in passes of similar lengths."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..model.backbone import text_config
from ..model.thinking import Editor
from ..training.teacher_forcing import batch_tokens
from . import padding
from .prefixes import BLOCK_TOKENS, Block, PrefixCache, keys_of
from .texts import Texts


class Prompt(NamedTuple):
    ids: Sequence[int]
    editors: set[Editor]  # that have to read it
    scope: str = ""  # only prompts of one scope share their openings


class Pass(NamedTuple):
    """Prompts that were read together."""

    numbers: list[int]  # their places among all prompts, in the order of the texts
    texts: Texts
    states: list[Tensor]  # each one's final states: [tokens, d]
    cached_tokens: int  # of each, that came from the prefix cache


def prefill(
    lm: PreTrainedModel, prompts: Sequence[Prompt], prefixes: PrefixCache | None = None
) -> Iterator[Pass]:
    """Without `prefixes`, openings are shared only among these prompts."""
    if not Texts(lm).is_by_position:
        yield from _with_recurrent_state(lm, prompts)
        return
    keys = [keys_of(lm, prompt.ids, prompt.scope) for prompt in prompts]
    cache = prefixes or PrefixCache.for_prompts(keys)

    def read(numbers: list[int], opening: list[Block]) -> Pass:
        own = [prompts[number] for number in numbers]
        texts = Texts(lm)
        states = texts.start([each.ids for each in own], [each.editors for each in own], opening)
        for row, number in enumerate(numbers):
            cache.keep(keys[number], len(opening), partial(texts.block, states, row))
        texts.align_ends()
        real = [states[row, : len(each.ids)] for row, each in enumerate(own)]
        return Pass(numbers, texts, real, len(opening) * BLOCK_TOKENS)

    readers = Counter(key for own in keys for key in own)
    by_opening: dict[tuple[bool, int | None], tuple[list[int], list[Block]]] = {}
    for number in sorted(range(len(prompts)), key=lambda number: -len(prompts[number].ids)):
        opening = cache.find(keys[number], prompts[number].editors)
        readers.subtract(keys[number])
        saved = BLOCK_TOKENS * sum(readers[key] for key in keys[number][len(opening) :])
        if saved > _cost_of_a_pass(lm):  # the prompts that follow will find its opening
            yield read([number], opening)
        else:
            is_long = padding.is_long(lm, len(prompts[number].ids))
            kind = is_long, id(opening[-1]) if opening else None
            by_opening.setdefault(kind, ([], opening))[0].append(number)
    for numbers, opening in by_opening.values():
        lengths = {n: len(prompts[n].ids) - len(opening) * BLOCK_TOKENS for n in numbers}
        for some in _of_similar_length(lm, lengths):
            yield read(some, opening)


def _cost_of_a_pass(lm: PreTrainedModel) -> int:
    """In tokens: about how many could be read in the time that a pass takes for none."""
    return 32 if lm.device.type == "cpu" and text_config(lm).hidden_size >= 256 else 512


def _of_similar_length(lm: PreTrainedModel, lengths: dict[int, int]) -> Iterator[list[int]]:
    """Groups of the keys of `lengths`, which go from the longest down."""
    most_padding = _cost_of_a_pass(lm) if padding.takes_padding(lm) else 0
    group: list[int] = []
    padded = 0
    for number, length in lengths.items():
        longest = lengths[group[0]] if group else length
        padded += longest - length
        if group and (padded > most_padding or longest * (len(group) + 1) > batch_tokens(lm)):
            yield group
            group = []
            padded = 0
        group.append(number)
    yield group


def _with_recurrent_state(lm: PreTrainedModel, prompts: Sequence[Prompt]) -> Iterator[Pass]:
    """Such a state cannot be cut, moved or joined, so prompts are padded as `generate` has them."""
    groups = defaultdict(list)
    for number, prompt in enumerate(prompts):
        length = len(prompt.ids)
        groups[padding.is_long(lm, length) if padding.takes_padding(lm) else length].append(number)
    for numbers in groups.values():
        own = [prompts[number] for number in numbers]
        texts = Texts(lm)
        texts.seat([each.editors for each in own])
        ids = pad_sequence([torch.tensor(each.ids) for each in own], True, -1, "left")
        states = texts.extend(ids)
        yield Pass(numbers, texts, [states[n, -len(each.ids) :] for n, each in enumerate(own)], 0)
