"""Salience: whether a token belongs to the facts of a task, or to the prose between them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import norm
from .reader import NEIGHBOURS, NewTokens, TextMemory

REACH = 8  # later tokens that vote on a token, since a statement's opening says little
LEAST_SALIENCE = 0.01  # a fainter token gets no mark
_WIDTH = 48
_SURE_LOGIT = 5.0
_LITTLE_PROSE = 32  # tokens


class Salience(nn.Module):
    """It reads the tokens alone, so it is the same at any distance from the start of a text."""

    def __init__(self, code_size: int) -> None:
        super().__init__()
        self.read_code = nn.Linear(code_size, _WIDTH, bias=False)
        self.neighbours = nn.Linear(NEIGHBOURS * _WIDTH, 2 * _WIDTH)
        self.vote = nn.Linear(2 * _WIDTH, 1 + REACH)
        self.vote_on_later: nn.Linear | None = None

    def look_back(self) -> None:
        """Let earlier tokens vote too, since a fact's full stop is like any other."""
        self.vote_on_later = nn.Linear(2 * _WIDTH, REACH, bias=False)
        nn.init.zeros_(self.vote_on_later.weight)

    def reset_parameters(self) -> None:
        """Until it is trained, every token counts in full."""
        self._vote_alike(_SURE_LOGIT)

    def ignore_text(self) -> None:
        self._vote_alike(-_SURE_LOGIT)

    @torch.no_grad()
    def _vote_alike(self, logit: float) -> None:
        self.vote.weight.zero_()
        self.vote.bias.fill_(logit / (1 + REACH))
        if self.vote_on_later:
            self.vote_on_later.weight.zero_()

    def forward(self, new: NewTokens, tail: TextMemory | None = None) -> Tensor:
        """Each new token's votes on itself, 8 before it, and maybe 8 after: [batch, new, 17]."""

        def inputs(text: TextMemory) -> Tensor:
            return norm(self.read_code(text.codes.chunk(2, -1)[1]))

        around = new.neighbourhoods(inputs(tail) if tail else None, inputs(new.memory))
        hidden = F.gelu(self.neighbours(around))
        votes = [vote(hidden) for vote in (self.vote, self.vote_on_later) if vote]
        return new.without_padding(torch.cat(votes, -1))


def salience_logits(votes: Tensor, position_ids: Tensor) -> Tensor:
    """The sum of the votes on each token, [batch, positions]. Those of the last few are partial."""
    length = votes.shape[1]
    # [batch, votes, positions], since in ONNX Runtime a row is far quicker to cut than a column.
    padded = F.pad(votes.mT, (REACH, REACH))

    def cast_at(offset: int, channel: int) -> Tensor:
        return padded[:, channel, REACH + offset : REACH + offset + length]

    later = [cast_at(k, k) for k in range(1 + REACH)]
    # The end of a packed text has no vote on the next one.
    distances = range(1, votes.shape[-1] - REACH)
    earlier = [cast_at(-k, REACH + k) * (position_ids >= k) for k in distances]
    return torch.stack(later + earlier).float().sum(0)


def with_asides_kept(salience: Tensor, attention_mask: Tensor) -> Tensor:
    """Raised to 1 in a text with little prose, and unchanged with twice as much; [tokens, seen].

    So few tokens drown no fact, and they are likelier to be a fact in new wording than prose.
    """
    prose = ((1 - salience) * attention_mask).sum(1, keepdim=True)
    return salience + (1 - salience) * (2 - prose / _LITTLE_PROSE).clamp(0, 1)
