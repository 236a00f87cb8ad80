"""Salience: whether a token belongs to the facts of a task, or to the prose between them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import norm
from .reader import NEIGHBOURS, NewTokens, TextMemory

LOOK_AHEAD = 8  # later tokens that vote on a token, since a statement's opening says little
LEAST_SALIENCE = 0.01  # a fainter token gets no mark
_WIDTH = 48
_SURE_LOGIT = 5.0


class Salience(nn.Module):
    """It reads the tokens alone, so it is the same at any distance from the start of a text."""

    def __init__(self, code_size: int) -> None:
        super().__init__()
        self.read_code = nn.Linear(code_size, _WIDTH, bias=False)
        self.neighbours = nn.Linear(NEIGHBOURS * _WIDTH, 2 * _WIDTH)
        self.vote = nn.Linear(2 * _WIDTH, 1 + LOOK_AHEAD)

    def reset_parameters(self) -> None:
        """Until it is trained, every token counts in full."""
        self._vote_alike(_SURE_LOGIT)

    def ignore_text(self) -> None:
        self._vote_alike(-_SURE_LOGIT)

    @torch.no_grad()
    def _vote_alike(self, logit: float) -> None:
        self.vote.weight.zero_()
        self.vote.bias.fill_(logit / (1 + LOOK_AHEAD))

    def forward(self, new: NewTokens, tail: TextMemory | None = None) -> Tensor:
        """Each new token's votes on itself and those before it: [batch, new, 1 + LOOK_AHEAD]."""

        def inputs(text: TextMemory) -> Tensor:
            return norm(self.read_code(text.codes.chunk(2, -1)[1]))

        around = new.neighbourhoods(inputs(tail) if tail else None, inputs(new.memory))
        return new.without_padding(self.vote(F.gelu(self.neighbours(around))))


def salience_logits(votes: Tensor) -> Tensor:
    """The sum of the votes on each token, [batch, positions]. Those of the last few are partial."""
    later = F.pad(votes, (0, 0, 0, LOOK_AHEAD))
    length = votes.shape[1]
    return torch.stack([later[:, k : k + length, k] for k in range(1 + LOOK_AHEAD)]).float().sum(0)
