"""A linear probe: logistic regression on the mean of the backbone's states over a prompt.

It costs seconds once the states are stored, so every task with a closed set of answers has two:
one as a rival, and one inside the editor.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import TokenRows
from ..model.editor import LABEL_TOKENS, MarksEditor
from .states import StateStore

PROBE = "linear-probe"  # in results
RIDGES = (1000.0, 100.0, 10.0, 1.0, 0.1)  # against the loss summed over rows, as 1 / C
_ITERATIONS = 60  # of L-BFGS at each ridge, which starts from the solution at the one before
_BATCH_TOKENS = 2048
MAX_ROWS = 20_000  # of training, whose mean states are all held in memory


@dataclass(frozen=True)
class Probe:
    mean: Tensor  # [features]
    spread: Tensor  # [features]
    weight: Tensor  # [labels, features]
    bias: Tensor  # [labels]

    def __call__(self, features: Tensor) -> Tensor:
        """Logits, [rows, labels]."""
        return F.linear((features - self.mean) / self.spread, self.weight, self.bias)


def mean_states(states: StateStore, editor: MarksEditor | None = None) -> Tensor:
    """Over each prompt: [rows, taps x d]. With an `editor`, of what its own probe reads.

    Raw states leave the first token out: as attention's sink, its state is huge.
    """
    rows = states.rows[:MAX_ROWS] if editor else states.rows
    means: dict[int, Tensor] = {}
    for group in rows.by_length(_BATCH_TOKENS):
        features = states[rows.batch(group).to(states.lm.device)]
        features = editor.reader.standardised(features) if editor else features.flatten(2)
        for row, own in zip(group.tolist(), features, strict=True):
            end = int(rows.prompt_lengths[row])
            start = max(0, end - editor.settings.window) if editor else min(1, end - 1)
            means[row] = own[start:end].float().mean(0)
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
    probes = []
    for ridge in RIDGES:
        _minimise(weight, bias, standardised, labels, ridge)
        probes.append(Probe(mean, spread, weight.detach().clone(), bias.detach().clone()))
    held_features, held_labels = validation
    return min(
        probes, key=lambda p: float(F.cross_entropy(p(held_features), held_labels, reduction="sum"))
    )


@torch.no_grad()
def teach_labels(editor: MarksEditor, examples: StateStore, validation: StateStore) -> None:
    """Fit the editor's own probe. A label is an answer's tokens."""
    assert editor.probe
    labels = labels_in(examples.rows)

    def labelled(store: StateStore) -> tuple[Tensor, Tensor]:
        means = mean_states(store, editor)
        numbers = [labels.get(tuple(store.rows.halves(row)[1]), -1) for row in range(len(means))]
        wanted = torch.tensor(numbers, device=means.device)
        return means[wanted >= 0], wanted[wanted >= 0]

    probe = fit_probe(*labelled(examples), labelled(validation), len(labels))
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
    answers = sorted({tuple(rows.halves(row)[1]) for row in range(len(rows))})
    return {answer: number for number, answer in enumerate(answers)}


def _minimise(weight: Tensor, bias: Tensor, features: Tensor, labels: Tensor, ridge: float) -> None:
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        penalty = ridge / (2 * len(labels)) * weight.square().sum()
        total = F.cross_entropy(F.linear(features, weight, bias), labels) + penalty
        total.backward()
        return total.detach()

    optimiser.step(loss)
