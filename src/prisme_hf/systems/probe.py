"""A linear probe: logistic regression on the mean of the backbone's states over a prompt.

It costs seconds once the states are stored, so every task with a closed set of answers meets it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ..training.states import StateStore

PROBE = "linear-probe"  # in results
RIDGES = (1000.0, 100.0, 10.0, 1.0, 0.1)  # against the loss summed over rows, as 1 / C
_ITERATIONS = 60  # of L-BFGS at each ridge, which starts from the solution at the one before
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Probe:
    mean: Tensor  # [features]
    spread: Tensor  # [features]
    weight: Tensor  # [labels, features]
    bias: Tensor  # [labels]

    def __call__(self, features: Tensor) -> Tensor:
        """Logits, [rows, labels]."""
        return F.linear((features - self.mean) / self.spread, self.weight, self.bias)


def mean_states(states: StateStore) -> Tensor:
    """[rows, taps x d]. The first token is left out: as attention's sink, its state is huge."""
    rows = states.rows
    means: dict[int, Tensor] = {}
    for group in rows.by_length(_BATCH_TOKENS):
        features = states[rows.batch(group).to(states.lm.device)]
        for row, own in zip(group.tolist(), features, strict=True):
            end = int(rows.prompt_lengths[row])
            means[row] = own[min(1, end - 1) : end].float().mean(0).flatten()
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
