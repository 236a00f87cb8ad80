"""The teacher-forced loss of reference answers, from a batch that has just read their prompts."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..model.thinking import Editor
from ..training.teacher_forcing import score_tokens
from .decoding import Generation
from .engine import Batch, Group
from .padding import is_long
from .prefill import Prompt, prefill
from .texts import Texts


class _Answers(NamedTuple):
    """Some answers in `texts`, one in each. The tensors have the tokens that predict them."""

    numbers: list[int]
    texts: Texts
    sequences: Tensor
    positions: Tensor
    states: Tensor


def score_references(
    batch: Batch, generations: Sequence[list[Generation]], answers: Sequence[list[int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each answerer, the loss and the actions of every token of every answer.

    The batch stays as it is. The backbone reads the answers only once.
    """
    thinkings = [own[0].thinking for own in generations]
    editors = {thinking.editor for thinking in thinkings if thinking.editor}
    scores: list[dict[int, tuple[Tensor, Tensor]]] = [{} for _ in thinkings]
    for numbers, texts, *at, states in _read(batch, generations[0], answers, editors):
        lengths = [len(answers[number]) for number in numbers]
        targets = torch.tensor([t for n in numbers for t in answers[n]], device=states.device)
        for thinking, own in zip(thinkings, scores, strict=True):
            edited, actions = texts.think(thinking, at[0], at[1], states)
            losses, _ = score_tokens(batch.lm, edited, targets)
            pairs = zip(losses.cpu().split(lengths), actions.cpu().split(lengths), strict=True)
            own |= zip(numbers, pairs, strict=True)
    for own in scores:
        in_order = [own[number] for number in range(len(answers))]
        yield torch.cat([pair[0] for pair in in_order]), torch.cat([pair[1] for pair in in_order])


def _read(
    batch: Batch, asked: Sequence[Generation], answers: Sequence[list[int]], editors: set[Editor]
) -> Iterator[_Answers]:
    wholes = [each.prompt_ids + answer[:-1] for each, answer in zip(asked, answers, strict=True)]
    outgrown: list[int] = []  # the answer takes the text past LongRoPE's threshold
    for group in batch.groups:
        numbers: list[int] = []
        for number in (number for number, each in enumerate(asked) if each in group.sequences):
            stays = is_long(batch.lm, len(wholes[number])) == group.is_long
            (numbers if stays else outgrown).append(number)
        if numbers:
            parents = [group.sequences[asked[number]] for number in numbers]
            yield _continued(group, parents, numbers, [answers[n] for n in numbers], editors)
    for read in prefill(batch.lm, [Prompt(wholes[number], editors) for number in outgrown]):
        numbers = [outgrown[number] for number in read.numbers]
        lengths = [len(answers[number]) for number in numbers]
        states = torch.cat([own[-n:] for own, n in zip(read.states, lengths, strict=True)])
        sequences = torch.repeat_interleave(torch.tensor(lengths)).to(states.device)
        positions = torch.cat([torch.arange(-n, 0) for n in lengths]).to(states.device)
        yield _Answers(numbers, read.texts, sequences, positions, states)


def _continued(
    group: Group,
    parents: list[int],
    numbers: list[int],
    answers: Sequence[list[int]],
    editors: set[Editor],
) -> _Answers:
    texts = copy.copy(group.texts)
    texts.select(parents, [editors] * len(parents))
    states = group.hidden[parents]  # the prompt's last token predicts the answer's first
    targets = pad_sequence([torch.tensor(answer) for answer in answers], True, -1).to(states.device)
    attention_mask = targets >= 0
    if targets.shape[1] > 1:
        states = torch.cat(
            [states, texts.extend(targets[:, :-1].where(attention_mask[:, 1:], -1))], 1
        )
    sequences, places = attention_mask.nonzero().unbind(1)
    return _Answers(numbers, texts, sequences, places - targets.shape[1], states[attention_mask])
