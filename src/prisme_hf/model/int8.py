"""Copies of a model's matrices in 8 bits, for a compiled step that is bound by reading them.

Activations are not rounded, so a backbone's outlying channels cost no accuracy.
"""

from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .compiling import matrix_times
from .private import with_submodule

_LARGEST_STEP = 127
_WORTH_ROUNDING = 2**16  # weights; a smaller matrix costs little, and may be choosing experts


def in_int8(module: nn.Module) -> nn.Module:
    """A copy that shares everything but its large matrices. `module` is left as it is."""
    if type(module) in (nn.Linear, Conv1D):  # a subclass may compute otherwise
        layer = cast(nn.Linear | Conv1D, module)
        return _Int8Linear(layer) if layer.weight.numel() >= _WORTH_ROUNDING else layer
    for name, child in list(module.named_children()):
        module = with_submodule(module, name, in_int8(child))
    return module


class _Int8Linear(nn.Module):
    """Each row is rounded on a scale of its own."""

    def __init__(self, stock: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.stock = stock
        self.weight = stock.weight  # some models ask it for their dtype
        rows = (stock.weight.T if isinstance(stock, Conv1D) else stock.weight).detach().float()
        scale = rows.abs().amax(1).clamp(min=torch.finfo().tiny) / _LARGEST_STEP
        steps = (rows / scale[:, None]).round().to(torch.int8).contiguous()
        self.steps = nn.Parameter(steps, requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, vectors: Tensor) -> Tensor:
        if vectors.numel() != vectors.shape[-1]:
            return self.stock(vectors)
        product = matrix_times(self.steps, vectors.flatten().float()) * self.scale
        if self.stock.bias is not None:
            product = product + self.stock.bias
        return product.to(vectors.dtype).view(*vectors.shape[:-1], -1)
