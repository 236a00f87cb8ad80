"""A few of the backbone's attention heads, predicted from a layer that the editor reads anyway.

A pretrained model attends to the answer to a question long before it can write it. Its attention
is hard to reach in a cache or an exported graph, but a head's queries and keys are close to linear
in a nearby layer's states. `training/borrowing.py` chooses the heads, and fits these maps.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEADS = 8
HEAD_SIZE = 32
CHANNELS = 2 * HEADS * HEAD_SIZE  # of a token: its queries, and then its keys
_MASKED = -1e4


class BorrowedHeads(nn.Module):
    """Until they are fitted, they attend to all tokens alike."""

    tap: Tensor  # [1]: the one that they read
    weight: Tensor  # [channels, d]
    bias: Tensor

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.register_buffer("tap", torch.zeros(1).int())
        self.register_buffer("weight", torch.zeros(CHANNELS, hidden_size))
        self.register_buffer("bias", torch.zeros(CHANNELS))

    def forward(self, features: Tensor) -> Tensor:
        """From standardised features, [..., taps, d], to [..., channels]."""
        return F.linear(features.index_select(-2, self.tap).squeeze(-2), self.weight, self.bias)


def attention_over_even(queries: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Attention weights, over those of an even spread, so that they hold for any length.

    `queries` is [prompts, heads, asking, size], `keys` [prompts, heads, positions, size], and
    `mask` [prompts, positions]. Returns [prompts, heads, asking, positions].
    """
    mask = mask[:, None, None]
    weights = (queries @ keys.mT).float().where(mask, _MASKED).softmax(-1)
    return weights * mask.sum(-1, keepdim=True)
