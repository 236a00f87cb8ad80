"""Muon for hidden matrices and AdamW for the rest; and L-BFGS for what is fitted outright."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_WORTH_THE_GRAM = 128  # columns; a smaller matrix is quick either way
_MOMENTUM = 0.95
_ADAMW_UPDATE_RMS = 0.2


def orthogonalise(matrices: Tensor, in_16_bits: bool = False) -> Tensor:
    """Push the singular values of each of [count, rows, columns] towards one."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, in_16_bits).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda or in_16_bits else x
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1] >= _WORTH_THE_GRAM:
        return _inverse_root(x @ x.mT) @ x
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _inverse_root(gram: Tensor) -> Tensor:
    """The same iteration on a wide matrix's small Gram matrix. It is unstable in 16 bits."""
    a, b, c = _NEWTON_SCHULZ
    product = gram
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        product = factor @ product if step else factor
        if step + 1 < _NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return product


class Muon(torch.optim.AdamW):
    """AdamW, except for the matrices named as `orthogonalised`.

    `torch.optim.Muon` always works in bfloat16, which is many times slower on most CPUs.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        orthogonalised: Collection[str],
        decayed: Collection[str],
        lr: float,
        weight_decay: float,
        in_16_bits: bool = False,
    ) -> None:
        matrices = [weight for name, weight in weights.items() if name in orthogonalised]
        others = [weight for name, weight in weights.items() if name not in orthogonalised]
        # Decay is applied in `step`. A group of its own would renumber checkpoints' weights.
        self.decayed = [weights[name] for name in decayed] if weight_decay else []
        self.weight_decay = weight_decay
        self.in_16_bits = in_16_bits
        groups = [{"params": matrices}, {"params": others}]
        super().__init__(groups, lr=lr, betas=(0.9, 0.98), weight_decay=0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        group = self.param_groups[0]
        for weight in self.decayed:
            if weight.grad is not None:
                weight.mul_(1 - group["lr"] * self.weight_decay)
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape.setdefault(weight.shape, []).append(weight)
        for shape, weights in by_shape.items():
            directions = torch.stack([self._look_ahead(w) for w in weights])
            updates = orthogonalise(directions, self.in_16_bits)
            # An orthogonal update has an RMS of 1 / sqrt(longer side).
            rate = group["lr"] * _ADAMW_UPDATE_RMS * max(shape) ** 0.5
            for weight, update in zip(weights, updates, strict=True):
                weight.add_(update, alpha=-rate)
                weight.grad = None  # so that AdamW passes over it
        super().step()

    def _look_ahead(self, weight: Tensor) -> Tensor:
        """Nesterov momentum."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            # AdamW expects a step count in every state that it loads.
            state.update(momentum=torch.zeros_like(weight), step=torch.zeros(()))
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)


def minimise(
    loss: Callable[[], Tensor], weights: list[Tensor], iterations: int, history: int = 100
) -> None:
    """Change `weights` in place, for a loss that is cheap enough to take over all its rows."""
    optimiser = torch.optim.LBFGS(
        weights, max_iter=iterations, history_size=history, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        optimiser.zero_grad()
        total = loss()
        total.backward()
        return total.detach()

    optimiser.step(evaluate)
