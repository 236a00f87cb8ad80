"""A linear probe: logistic regression on the mean of the backbone's states over a prompt.

It costs seconds once the states are stored, so every task with a closed set of answers has two:
one as a rival, and one inside the editor.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import TokenRows, common_prefix
from ..model.editor import MarksEditor
from ..model.probe import LABEL_TOKENS, LabelProbe, TrieProbe
from .label_trie import label_numbers
from .optimiser import minimise
from .states import StateStore

PROBE = "linear-probe"  # in results
RIDGES = (1000.0, 100.0, 10.0, 1.0, 0.1)  # against the loss summed over rows, as 1 / C
_ITERATIONS = 60  # of L-BFGS at each ridge, which starts from the solution at the one before
_BATCH_TOKENS = 2048
_FEWEST_REHEARSED = 16  # rows of each earlier label
_TRUSTED_ALONE = 0.6  # the share of a guess's errors that a probe must avoid, to answer alone
MAX_ROWS = 20_000  # of training, whose mean states are all held in memory

Rows = tuple[Tensor, Tensor]  # features, [rows, features], and the numbers of their labels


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


class Fitted(NamedTuple):
    probe: Probe
    turn: Turn
    training: Rows
    validation: Rows


def probe_states(
    training: Labelled, validation: Labelled, label_count: int, editor: MarksEditor | None = None
) -> Fitted:
    """On whole prompts, or on their last turns if the `validation` rows do better so."""

    def pooled(part: Labelled, turn: Turn) -> Rows:
        means = mean_states(part.states, turn, editor, len(part.numbers))
        numbers = torch.tensor(part.numbers, device=means.device)
        return means[numbers >= 0], numbers[numbers >= 0]

    earlier = editor.probe if editor and isinstance(editor.probe, TrieProbe) else None
    start = (earlier.weight.detach(), earlier.bias.detach()) if earlier else None
    tried = []
    for turn in _turns(training.states.rows[:MAX_ROWS]):
        held_out = pooled(validation, turn)
        rows = pooled(training, turn)
        rows = _with_rehearsal(*rows, earlier.class_means) if earlier else rows
        probe = fit_probe(*rows, held_out, label_count, start)
        tried.append(Fitted(probe, turn, rows, held_out))
    return min(tried, key=lambda fitted: fitted.probe.loss(*fitted.validation))


def _class_means(features: Tensor, labels: Tensor, label_count: int) -> Tensor:
    """[labels, features]; zeros for a label that has no row."""
    sums = features.new_zeros(label_count, features.shape[1]).index_add(0, labels, features)
    return sums / labels.bincount(minlength=label_count).clamp(min=1)[:, None]


def _with_rehearsal(features: Tensor, labels: Tensor, earlier_means: Tensor) -> Rows:
    """Add stand-ins for the labels that an earlier fit learned, where these rows have few of them.

    Each is its label's stored mean, plus the deviation of some real row from its own label's.
    """
    counts = labels.bincount(minlength=len(earlier_means))
    usual = max(_FEWEST_REHEARSED, int(counts[counts > 0].float().median()))
    lacking = (min(usual, MAX_ROWS // len(counts)) - counts).clamp(min=0) * earlier_means.any(1)
    rehearsed = torch.arange(len(counts), device=labels.device).repeat_interleave(lacking)
    draws = torch.Generator().manual_seed(0)
    donors = torch.randint(len(labels), rehearsed.shape, generator=draws).to(labels.device)
    deviations = features[donors] - _class_means(features, labels, len(counts))[labels[donors]]
    stand_ins = earlier_means[rehearsed] + deviations
    return torch.cat([features, stand_ins]), torch.cat([labels, rehearsed])


def _turns(rows: TokenRows) -> list[Turn]:
    """A template closes turns with the token that closes answers; some, the request's too."""
    end = int(rows.pair(0)[1][-1])
    prompts = [prompt[::-1] for prompt in rows.prompts()]
    inside = common_prefix(prompts).count(end)
    has_earlier_turns = any(prompt[:-1].count(end) > inside for prompt in prompts)
    return [Turn(), Turn(end, inside)] if has_earlier_turns else [Turn()]


def mean_states(
    states: StateStore, turn: Turn, editor: MarksEditor | None = None, count: int | None = None
) -> Tensor:
    """Over the first `count` prompts: [rows, taps x d]. With an `editor`, as its probe reads them.

    Raw states leave the first token out: as attention's sink, its state is huge.
    """
    rows = states.rows[:count]
    # One block, since a small tensor for each row would pin the batches' freed memory.
    means = torch.empty(len(rows), math.prod(states.shape), device=states.lm.device)
    for group in rows.by_length(_BATCH_TOKENS):
        features = states[rows.batch(group).to(states.lm.device)]
        features = editor.reader.standardised(features) if editor else features.flatten(2)
        for row, own in zip(group.tolist(), features, strict=True):
            prompt = np.array(rows.pair(row)[0])
            end = len(prompt)
            start = max(0, end - (editor.settings.window or end)) if editor else min(1, end - 1)
            in_turn = int(((prompt[::-1] == turn.end_token).cumsum() <= turn.ends_inside).sum())
            means[row] = own[max(start, end - max(1, in_turn)) : end].float().mean(0)
    return means


def fit_probe(
    features: Tensor,
    labels: Tensor,
    validation: Rows,
    label_count: int,
    start: tuple[Tensor, Tensor] | None = None,
) -> Probe:
    """At the ridge that gives the `validation` rows the lowest loss.

    The ridge pulls towards `start`, an earlier weight and bias for the same features, or else 0.
    """
    mean = features.mean(0)
    spread = features.std(0).clamp(min=1e-4)
    standardised = (features - mean) / spread
    prior = start[0] * spread if start else features.new_zeros(label_count, features.shape[1])
    weight = prior.clone().requires_grad_()
    bias = F.linear(mean, *start) if start else features.new_zeros(label_count)
    bias.requires_grad_()

    def loss(ridge: float) -> Tensor:
        penalty = ridge / (2 * len(labels)) * (weight - prior).square().sum()
        return F.cross_entropy(F.linear(standardised, weight, bias), labels) + penalty

    probes = []
    for ridge in RIDGES:
        minimise(partial(loss, ridge), [weight, bias], _ITERATIONS, history=10)
        probes.append(Probe(mean, spread, weight.detach().clone(), bias.detach().clone()))
    return min(probes, key=lambda probe: probe.loss(*validation))


@torch.no_grad()
def teach_labels(editor: MarksEditor, examples: StateStore, validation: StateStore) -> bool:
    """Fit the editor's own probe. Returns whether it should answer alone.

    It should where it classifies well, and alone remembers some labels of an earlier fit: the other
    parts have just learned never to give those.
    """
    own = editor.probe
    assert isinstance(own, TrieProbe | LabelProbe)

    def labelled(store: StateStore) -> Labelled:
        answers = store.rows[:MAX_ROWS].answers()
        if isinstance(own, TrieProbe):
            return Labelled(store, label_numbers(own, answers))
        labels = labels_in(examples.rows)
        return Labelled(store, [labels.get(tuple(answer), -1) for answer in answers])

    training = labelled(examples)
    probe, turn, rows, unseen = probe_states(training, labelled(validation), len(own.bias), editor)
    own.turn.copy_(torch.tensor(turn))
    own.weight.copy_(probe.weight / probe.spread)
    own.bias.copy_(probe(torch.zeros_like(probe.mean)))
    if not isinstance(own, TrieProbe):
        _fill_steps(own, editor, examples)
        return False
    remembered = set(own.class_means.any(1).nonzero().flatten().tolist())
    own.class_means.copy_(_class_means(*rows, len(own.bias)))
    return bool(remembered - set(training.numbers)) and _classifies_well(probe, *unseen)


def _classifies_well(probe: Probe, features: Tensor, labels: Tensor) -> bool:
    errors = int((probe(features).argmax(-1) != labels).sum())
    errors_of_a_guess = len(labels) - int(labels.bincount(minlength=1).max())
    return not errors_of_a_guess or errors <= (1 - _TRUSTED_ALONE) * errors_of_a_guess


def _fill_steps(probe: LabelProbe, editor: MarksEditor, examples: StateStore) -> None:
    """For a stored fit that was begun with this kind of probe."""
    labels = labels_in(examples.rows)
    rows = examples.rows
    cue = int(np.bincount(rows.ids[rows.starts + rows.prompt_lengths - 1]).argmax())
    places = {token: place for place, token in enumerate(editor.reader.answer_ids.tolist())}
    steps = torch.full((len(labels), LABEL_TOKENS, 2), -1)
    for label, number in labels.items():
        for at, (before, token) in enumerate(pairwise((cue, *label[:LABEL_TOKENS]))):
            if token in places:
                steps[number, at] = torch.tensor([before, places[token]])
    probe.steps.copy_(steps)


def labels_in(rows: TokenRows) -> dict[tuple[int, ...], int]:
    answers = sorted(set(map(tuple, rows.answers())))
    return {answer: number for number, answer in enumerate(answers)}
