"""The controller: what more actions would be worth, judged from the workspace alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import rms
from .settings import MAX_BUDGET, SLOTS
from .workspace import Workspace

SIGNALS = 2  # how far an action moved the marks, on average and at most
# Scale up the mark-movement features, and scale down the state features, on which it overfits.
SIGNAL_GAIN = 8
STATE_GAIN = 0.3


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
        """[tokens]: the largest `mean - caution * spread - cost * n`, for n up to `horizon`."""
        actions = torch.arange(1, MAX_BUDGET + 1, device=self.mean.device)
        net = self.mean - caution * self.spread - cost * actions
        return net.masked_fill(actions > horizon, -torch.inf).amax(-1) + advantage


class Controller(nn.Module):
    """It sees neither the right next token nor the logits."""

    def __init__(self, inputs: int, steps: int, width: int, size: int) -> None:
        super().__init__()
        self.width = width  # of the marks' summary, with which a slot starts
        self.read = nn.Linear(inputs, size, bias=False)
        self.step = nn.Parameter(torch.zeros(steps, size))
        self.mix = nn.Linear(size, size)
        self.predict = nn.Linear(size, 2 * MAX_BUDGET + 2 * SLOTS)
        self.slot_advantage = nn.Linear(width, 2, bias=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Untrained, it expects no gain from any action."""
        for weight in (*self.predict.parameters(), self.slot_advantage.weight):
            weight.zero_()

    def sense(
        self, step: int | Tensor, context: Tensor, total: Tensor, last_edit: Tensor
    ) -> Tensor:
        """Its first layer."""
        raise NotImplementedError

    def forecast(self, workspace: Workspace) -> Forecast:
        state = (workspace.context, workspace.slots, workspace.total, workspace.last_edit)
        return self(workspace.step, *state)

    def forward(
        self, step: int | Tensor, context: Tensor, slots: Tensor, total: Tensor, last_edit: Tensor
    ) -> Forecast:
        hidden = F.silu(self.sense(step, context, total, last_edit))
        hidden = hidden + F.silu(self.mix(hidden))
        mean, spread, by_slot = self.predict(hidden).split([MAX_BUDGET, MAX_BUDGET, 2 * SLOTS], -1)
        advantage = (
            by_slot.view(-1, 2, SLOTS) + self.slot_advantage(rms(slots[..., : self.width])).mT
        )
        return Forecast(mean, F.softplus(spread), advantage - advantage.mean(-1, keepdim=True))


class MarksController(Controller):
    """It is told whether the marks still change, and not the step.

    A count of actions that was learned on shallow problems would cut deeper ones short.
    """

    def __init__(self, context_size: int, width: int, size: int) -> None:
        super().__init__(context_size + width + 2 * (1 + SIGNALS), 1, width, size)

    def sense(
        self, step: int | Tensor, context: Tensor, total: Tensor, last_edit: Tensor
    ) -> Tensor:
        both = torch.stack([total, last_edit], 1)
        lengths = both[..., : self.width].norm(dim=-1)
        signals = SIGNAL_GAIN * both[..., self.width : self.width + SIGNALS].flatten(1)
        # The glance's state is read only before the first action.
        states = [rms(context) * (lengths[:, :1] == 0), rms(total[:, : self.width])]
        features = torch.cat([STATE_GAIN * torch.cat(states, -1), lengths.log1p(), signals], -1)
        return self.read(features) + self.step
