"""A linear probe: logistic regression on the mean of the backbone's states over a prompt.

It costs seconds once the states are stored, so every task with a closed set of answers has two:
one as a rival, and one inside the editor.
"""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import TokenRows
from ..model.editor import MarksEditor
from ..model.probe import LABEL_TOKENS
from .optimiser import minimise
from .states import StateStore

PROBE = "linear-probe"  # in results
RIDGES = (1000.0, 100.0, 10.0, 1.0, 0.1)  # against the loss summed over rows, as 1 / C
_ITERATIONS = 60  # of L-BFGS at each ridge, which starts from the solution at the one before
_BATCH_TOKENS = 2048
MAX_ROWS = 20_000  # of training, whose mean states are all held in memory


class Turn(NamedTuple):
    """How far back a mean goes: over so many tokens that end a turn, and up to the next."""

    end_token: int = -1  # none, so the whole prompt
    ends_inside: int = 0


class Labelled(NamedTuple):
    states: StateStore
    numbers: list[int]  # of the first rows' labels; -1 for an answer that is none


@dataclass(frozen=True)
class Probe:
    mean: Tensor  # [features]
    spread: Tensor  # [features]
    weight: Tensor  # [labels, features]
    bias: Tensor  # [labels]

    def __call__(self, features: Tensor) -> Tensor:
        """Logits, [rows, labels]."""
        return F.linear((features - self.mean) / self.spread, self.weight, self.bias)

    def loss(self, features: Tensor, labels: Tensor) -> float:
        return float(F.cross_entropy(self(features), labels, reduction="sum"))


def probe_states(
    training: Labelled, validation: Labelled, label_count: int, editor: MarksEditor | None = None
) -> tuple[Probe, Turn]:
    """On whole prompts, or on their last turns if the `validation` rows do better so."""

    def pooled(part: Labelled, turn: Turn) -> tuple[Tensor, Tensor]:
        means = mean_states(part.states, turn, editor, len(part.numbers))
        numbers = torch.tensor(part.numbers, device=means.device)
        return means[numbers >= 0], numbers[numbers >= 0]

    tried = []
    for turn in _turns(training.states.rows[:MAX_ROWS]):
        held_out = pooled(validation, turn)
        probe = fit_probe(*pooled(training, turn), held_out, label_count)
        tried.append((probe.loss(*held_out), probe, turn))
    return min(tried, key=itemgetter(0))[1:]


def _turns(rows: TokenRows) -> list[Turn]:
    """A template closes turns with the token that closes answers; some, the request's too."""
    end = int(rows.pair(0)[1][-1])
    prompts = [prompt[::-1] for prompt in rows.prompts()]
    shared_ending = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
    inside = sum(tokens[0] == end for tokens in shared_ending)
    has_earlier_turns = any(prompt[:-1].count(end) > inside for prompt in prompts)
    return [Turn(), Turn(end, inside)] if has_earlier_turns else [Turn()]


def mean_states(
    states: StateStore, turn: Turn, editor: MarksEditor | None = None, count: int | None = None
) -> Tensor:
    """Over the first `count` prompts: [rows, taps x d]. With an `editor`, as its probe reads them.

    Raw states leave the first token out: as attention's sink, its state is huge.
    """
    rows = states.rows[:count]
    means: dict[int, Tensor] = {}
    for group in rows.by_length(_BATCH_TOKENS):
        features = states[rows.batch(group).to(states.lm.device)]
        features = editor.reader.standardised(features) if editor else features.flatten(2)
        for row, own in zip(group.tolist(), features, strict=True):
            prompt = np.array(rows.pair(row)[0])
            end = len(prompt)
            start = max(0, end - editor.settings.window) if editor else min(1, end - 1)
            in_turn = int(((prompt[::-1] == turn.end_token).cumsum() <= turn.ends_inside).sum())
            means[row] = own[max(start, end - max(1, in_turn)) : end].float().mean(0)
    return torch.stack([means[row] for row in range(len(rows))])


def fit_probe(
    features: Tensor, labels: Tensor, validation: tuple[Tensor, Tensor], label_count: int
) -> Probe:
    """At the ridge that gives the `validation` features and labels the lowest loss."""
    mean = features.mean(0)
    spread = features.std(0).clamp(min=1e-4)
    standardised = (features - mean) / spread
    weight = features.new_zeros(label_count, features.shape[1], requires_grad=True)
    bias = features.new_zeros(label_count, requires_grad=True)

    def loss(ridge: float) -> Tensor:
        penalty = ridge / (2 * len(labels)) * weight.square().sum()
        return F.cross_entropy(F.linear(standardised, weight, bias), labels) + penalty

    probes = []
    for ridge in RIDGES:
        minimise(partial(loss, ridge), [weight, bias], _ITERATIONS, history=10)
        probes.append(Probe(mean, spread, weight.detach().clone(), bias.detach().clone()))
    return min(probes, key=lambda probe: probe.loss(*validation))


@torch.no_grad()
def teach_labels(editor: MarksEditor, examples: StateStore, validation: StateStore) -> None:
    """Fit the editor's own probe. A label is an answer's tokens."""
    assert editor.probe
    labels = labels_in(examples.rows)

    def labelled(store: StateStore) -> Labelled:
        answers = store.rows[:MAX_ROWS].answers()
        return Labelled(store, [labels.get(tuple(answer), -1) for answer in answers])

    probe, turn = probe_states(labelled(examples), labelled(validation), len(labels), editor)
    editor.probe.turn.copy_(torch.tensor(turn))
    editor.probe.weight.copy_(probe.weight / probe.spread)
    editor.probe.bias.copy_(probe(torch.zeros_like(probe.mean)))
    rows = examples.rows
    cue = int(np.bincount(rows.ids[rows.starts + rows.prompt_lengths - 1]).argmax())
    places = {token: place for place, token in enumerate(editor.reader.answer_ids.tolist())}
    steps = torch.full((len(labels), LABEL_TOKENS, 2), -1)
    for label, number in labels.items():
        for at, (before, token) in enumerate(pairwise((cue, *label[:LABEL_TOKENS]))):
            if token in places:
                steps[number, at] = torch.tensor([before, places[token]])
    editor.probe.steps.copy_(steps)


def labels_in(rows: TokenRows) -> dict[tuple[int, ...], int]:
    answers = sorted(set(map(tuple, rows.answers())))
    return {answer: number for number, answer in enumerate(answers)}
