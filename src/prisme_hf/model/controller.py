"""The controller: what more actions would be worth, judged from the workspace alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .settings import MAX_BUDGET, SLOTS
from .workspace import Workspace, rms


class Forecast(NamedTuple):
    mean: Tensor  # [tokens, horizon]: the loss that 1, 2, ... more actions would save
    spread: Tensor  # [tokens, horizon]: the expected error of that mean
    # An action's advantage is its source's plus its target's; each averages zero over slots.
    advantage: Tensor  # [tokens, 2, slots]

    def best_action(self) -> tuple[Tensor, Tensor, Tensor]:
        """(source, target, advantage) of the best of the 240 pairs."""
        pairs = self.advantage[:, 0, :, None] + self.advantage[:, 1, None, :]
        is_same = torch.eye(SLOTS, dtype=torch.bool, device=pairs.device)
        advantage, pair = pairs.masked_fill(is_same, -torch.inf).flatten(1).max(-1)
        return pair // SLOTS, pair % SLOTS, advantage

    def worth(self, advantage: Tensor, horizon: int, cost: float, caution: float) -> Tensor:
        """The best net gain within `horizon` more actions, at lambda `cost` and kappa `caution`."""
        actions = torch.arange(1, MAX_BUDGET + 1, device=self.mean.device)
        net = self.mean - caution * self.spread - cost * actions
        return net.masked_fill(actions > horizon, -torch.inf).amax(-1) + advantage


class Controller(nn.Module):
    """It sees neither the target nor the logits."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.read = nn.Linear(3 * width + 3, size, bias=False)
        self.step = nn.Parameter(torch.empty(MAX_BUDGET, size))
        self.mix = nn.Linear(size, size)
        self.predict = nn.Linear(size, 2 * MAX_BUDGET + 2 * SLOTS)
        self.slot_advantage = nn.Linear(width, 2, bias=False)

    @torch.no_grad()
    def start(self) -> None:
        """Untrained, it expects no gain from any action."""
        for weight in (self.step, *self.predict.parameters(), self.slot_advantage.weight):
            weight.zero_()

    def forecast(self, workspace: Workspace) -> Forecast:
        state = (workspace.context, workspace.slots, workspace.total, workspace.last_edit)
        return self(workspace.step, *state)

    def forward(
        self, step: int | Tensor, context: Tensor, slots: Tensor, total: Tensor, last_edit: Tensor
    ) -> Forecast:
        width = context.shape[1]  # it reads the thoughts, and not the codes that follow them
        slots, total, last_edit = (part[..., :width] for part in (slots, total, last_edit))
        parts = torch.stack([context, total, last_edit], 1)
        features = torch.cat([rms(parts).flatten(1), parts.norm(dim=-1).log1p()], -1)
        hidden = F.silu(self.read(features) + self.step[step])
        hidden = hidden + F.silu(self.mix(hidden))
        mean, spread, by_slot = self.predict(hidden).split([MAX_BUDGET, MAX_BUDGET, 2 * SLOTS], -1)
        advantage = by_slot.view(-1, 2, SLOTS) + self.slot_advantage(rms(slots)).mT
        return Forecast(mean, F.softplus(spread), advantage - advantage.mean(-1, keepdim=True))
