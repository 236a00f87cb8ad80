"""The gate on the editor's output, which is shut on text that the editor was not trained for."""

from typing import Any

import torch
from torch import Tensor

# Relevance is the log-odds that a token is the task's. Doubt leaves the gate open.
SHUT_BELOW = -1.5
OPEN_ABOVE = 0.0


def gated(shift: Tensor, relevance: Tensor) -> Tensor:
    """`shift` is [tokens, d], and `relevance` [tokens]."""
    if torch.is_grad_enabled():
        return _OpensUnderTraining.apply(shift, relevance)
    return shift * _openness(relevance)


def _openness(relevance: Tensor) -> Tensor:
    return ((relevance[:, None] - SHUT_BELOW) / (OPEN_ABOVE - SHUT_BELOW)).clamp(0, 1)


class _OpensUnderTraining(torch.autograd.Function):
    """A token that has a loss is relevant: its gate is pushed open, and its shift learns meanwhile.

    With the true gradient, an editor that is shut on a new task could never be trained on it.
    """

    @staticmethod
    def forward(ctx: Any, shift: Tensor, relevance: Tensor) -> Tensor:
        ctx.save_for_backward(relevance)
        return shift * _openness(relevance)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (relevance,) = ctx.saved_tensors
        return gradient, -gradient.norm(dim=-1) * (relevance < OPEN_ABOVE)
