"""The ladder: a small causal network beside the backbone, which turns its features into contexts.

It reads the backbone alone, and looks at most `REACH` tokens back. So it can be cached, and its
cost for a token does not grow with the text.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .memory import window
from .settings import EditorSettings
from .workspace import norm

REACH = 256
NEIGHBOURS = 4  # tokens that are mixed first, so that a word's pieces become one thing
ECHO_HEADS = 4  # half gather what came before a mention, and half what came after
ECHO_SIZE = 16  # of each head
ECHO_WINDOW = 12  # tokens; should span a question that names two things
ECHO_WEIGHT = 0.5  # more learns relations sooner, and memorises other tasks sooner too
# Two tokens count as the same thing from the first cosine, and fully so from the second.
SAME_FROM, SAME_FULLY = 0.3, 0.6
DISTANCE_GAIN = 8  # a parameter that is multiplied by a gain learns that much faster


@dataclass(frozen=True)
class Rungs:
    """What later tokens need of earlier ones, at each height. All are [batch, columns, ...]."""

    inputs: Tensor
    mentions: Tensor  # for each of the echo's heads: a forget gate, a role and a value
    echoes: Tensor
    attended: Tensor  # each attention layer's keys and values


class Span(NamedTuple):
    """Some new tokens, at the end of the columns that they can look at."""

    positions: Tensor  # [batch, new]
    distance: Tensor  # [new, columns]: how far back each column lies
    visible: Tensor  # [batch, 1, new, columns]

    @classmethod
    def of(cls, positions: Tensor, columns: int) -> "Span":
        every = torch.arange(columns, device=positions.device)
        distance = every[columns - positions.shape[1] :, None] - every
        furthest = positions.clamp(0, REACH)[:, None, :, None]  # padding sees itself
        return cls(positions, distance, (distance >= 0) & (distance <= furthest))

    def last(self, part: Tensor, size: int) -> Tensor:
        """[batch, columns, x] to [batch, new, size * x]: each new token and those before it."""
        rows = torch.arange(len(part), device=part.device)[:, None]
        return window(part, rows, self.distance[:, 0], self.positions, size).flatten(2)


class FeedForward(nn.Module):
    """SwiGLU."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 2 * size, bias=False)
        self.contract = nn.Linear(size, width, bias=False)

    def forward(self, state: Tensor) -> Tensor:
        gate, signal = self.expand(norm(state)).chunk(2, -1)
        return self.contract(F.silu(gate) * signal)


class Echo(nn.Module):
    """Tells a token what was said round the earlier mentions of the same thing.

    Which tokens are the same is fixed and not learned, so that it holds for any name. Only how far
    a statement extends is learned, as a forget gate that each token applies to what passes over it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mention = nn.Linear(width, ECHO_HEADS * (2 + ECHO_SIZE))
        self.read = nn.Linear(ECHO_WINDOW * ECHO_HEADS * ECHO_SIZE, width, bias=False)

    def forward(self, mentions: Tensor, codes: Tensor, span: Span) -> Tensor:
        """The new tokens' echoes, from every column's `mentions` and `codes`."""
        by_head = torch.unflatten(mentions, -1, (ECHO_HEADS, -1)).transpose(1, 2)
        forget, role, values = by_head.split([1, 1, ECHO_SIZE], -1)
        cosine = codes[:, codes.shape[1] - len(span.distance) :] @ codes.mT
        same = ((cosine - SAME_FROM) / (SAME_FULLY - SAME_FROM)).clamp(0, 1)
        same = same[:, None] * (span.visible & (span.distance > 0))  # [batch, 1, new, mention]
        same = same * (1 + same.sum(-1, keepdim=True)).rsqrt()

        decay = F.logsigmoid(forget.float()).cumsum(2)
        column = torch.arange(codes.shape[1], device=codes.device)
        side = torch.arange(ECHO_HEADS, device=codes.device)[:, None, None] % 2 * 2 - 1
        is_on_side = side * (column - column[:, None]) > 0
        nearness = (decay - decay.mT).abs().neg().exp() * is_on_side  # [.., mention, column]
        weights = ((same * role.mT) @ nearness.to(same.dtype)) * span.visible
        return ECHO_WEIGHT * (weights @ values).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Causal attention with a learned bias for each distance, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        inner = heads * head_size
        self.query = nn.Linear(width, inner, bias=False)
        self.key_and_value = nn.Linear(width, 2 * inner, bias=False)
        self.distance_bias = nn.Parameter(torch.zeros(REACH + 1, heads))
        self.mix = nn.Linear(inner, width, bias=False)
        self.feed_forward = FeedForward(width, 2 * width)

    def forward(self, state: Tensor, earlier: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """The new tokens' states, and their keys and values."""
        normed = norm(state)
        own = self.key_and_value(normed)
        keys, values = self._by_head(torch.cat([earlier, own], 1)).chunk(2, 1)
        bias = F.embedding(span.distance.clamp(0, REACH), self.distance_bias).permute(2, 0, 1)
        queries = self._by_head(self.query(normed)) / self.head_size**0.5
        scores = queries @ keys.mT + DISTANCE_GAIN * bias
        fetched = scores.where(span.visible, -torch.inf).softmax(-1) @ values
        state = state + self.mix(fetched.transpose(1, 2).flatten(2))
        return state + self.feed_forward(state), own

    def _by_head(self, vectors: Tensor) -> Tensor:
        return torch.unflatten(vectors, -1, (-1, self.head_size)).transpose(1, 2)


class Ladder(nn.Module):
    def __init__(self, settings: EditorSettings) -> None:
        super().__init__()
        width = settings.width
        self.neighbours = nn.Linear(NEIGHBOURS * width, width, bias=False)
        self.before_echo = FeedForward(width, 2 * width)
        self.echo = Echo(width)
        self.after_echo = FeedForward(width, 2 * width)
        heads = (max(1, settings.heads // 2), 2 * settings.head_size)  # fewer pairs to weigh
        self.layers = nn.ModuleList(Attention(width, *heads) for _ in range(settings.ladder_layers))
        self.attended_size = settings.ladder_layers * 2 * math.prod(heads)

    def no_rungs(self, inputs: Tensor) -> Rungs:
        """Those of the text before the first of these `inputs`."""
        sizes = (
            inputs.shape[-1],
            self.echo.mention.out_features,
            ECHO_HEADS * ECHO_SIZE,
            self.attended_size,
        )
        return Rungs(*(inputs.new_zeros(len(inputs), 0, size) for size in sizes))

    def forward(
        self, inputs: Tensor, codes: Tensor, positions: Tensor, earlier: Rungs
    ) -> tuple[Tensor, Rungs]:
        """The new tokens' contexts and rungs. `codes` covers the earlier columns too."""
        span = Span.of(positions, codes.shape[1])
        nearby = span.last(torch.cat([earlier.inputs, inputs], 1), NEIGHBOURS)
        state = inputs + self.neighbours(nearby)
        state = state + self.before_echo(state)

        mentions = self.echo.mention(norm(state))
        echoes = self.echo(torch.cat([earlier.mentions, mentions], 1), codes, span)
        heard = span.last(torch.cat([earlier.echoes, echoes], 1), ECHO_WINDOW)
        state = state + self.echo.read(heard)
        state = state + self.after_echo(state)

        attended = []
        by_layer = earlier.attended.chunk(len(self.layers), -1)
        for layer, before in zip(self.layers, by_layer, strict=True):
            state, own = layer(state, before, span)
            attended.append(own)
        return state, Rungs(inputs, mentions, echoes, torch.cat(attended, -1))
