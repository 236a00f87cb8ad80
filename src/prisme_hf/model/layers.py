"""The small pieces that editors of every format are built from."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EPSILON = 1e-6


def rms(vectors: Tensor) -> Tensor:
    """RMS norm, without parameters."""
    return torch.rms_norm(vectors, vectors.shape[-1:], eps=EPSILON)


def norm(vectors: Tensor) -> Tensor:
    """Layer norm, without parameters. On a CPU it is one kernel, where `rms` is five."""
    return torch.layer_norm(vectors, vectors.shape[-1:], eps=EPSILON)


def unit(vectors: Tensor) -> Tensor:
    """Scaled to length one, unless it is zero."""
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=EPSILON)


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * size, bias=False)
        self.contract = nn.Linear(size, width, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        gate, signal = self.expand(norm(state)).chunk(2, -1)
        return self.contract(F.silu(gate) * signal)
