"""The editor's linear probe, for tasks whose answers are labels."""

import torch
from torch import Tensor, nn

LABEL_TOKENS = 16  # of each label get the probe's votes
LEAST_CHANCE = 1e-4


class LabelProbe(nn.Module):
    """Where answers are labels: a linear probe on the text's mean features, which votes for tokens.

    On a few thousand rows nothing that is trained by steps does as well.
    """

    steps: Tensor  # [labels, tokens, 2]: a token, and the place of the next among the answer tokens
    turn: Tensor  # the token that ends a turn, and how many of those a mean goes back over

    def __init__(self, features: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(labels, features))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.register_buffer("steps", torch.full((labels, LABEL_TOKENS, 2), -1, dtype=torch.int32))
        self.register_buffer("turn", torch.tensor([-1, 0], dtype=torch.int32))

    def forward(self, scores: Tensor, ids: Tensor, answers: int) -> Tensor:
        """Each answer token's logit, from the labels in which it follows the token in `ids`.

        `scores`, [tokens, labels], are the means over the text of `weight` times the features.
        """
        after, places = self.steps.unbind(-1)
        chances = (scores + self.bias).softmax(-1)[..., None] * (after == ids[:, None, None])
        votes = chances.new_zeros(len(ids), answers)
        votes = votes.index_add(1, places.clamp(min=0).flatten(), chances.flatten(1))
        return (votes / LEAST_CHANCE).log1p()
