"""Where answers are labels: a linear probe on the text's mean features, which votes for tokens.

On a few thousand rows nothing that is trained by steps does as well.
"""

import torch
from torch import Tensor, nn

STEPS = 16  # of a label's tokens get votes
LEAST_CHANCE = 1e-4


class LabelProbe(nn.Module):
    steps: Tensor  # [labels, STEPS, 2]: a token, and the place of the next among the answer tokens

    def __init__(self, features: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(labels, features))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.register_buffer("steps", torch.full((labels, STEPS, 2), -1, dtype=torch.int32))

    def forward(self, scores: Tensor, ids: Tensor, answers: int) -> Tensor:
        """Each answer token's logit, from the labels in which it follows the token in `ids`.

        `scores`, [tokens, labels], are the means over the text of `weight` times the features.
        """
        after, places = self.steps.unbind(-1)
        chances = (scores + self.bias).softmax(-1)[..., None] * (after == ids[:, None, None])
        votes = chances.new_zeros(len(ids), answers)
        votes = votes.index_add(1, places.clamp(min=0).flatten(), chances.flatten(1))
        return (votes / LEAST_CHANCE).log1p()
