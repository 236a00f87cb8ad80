"""The glance: one attention layer over the whole text, which a token takes before any action."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs, KeyValueMemory
from .layers import FeedForward, norm
from .memory import window
from .reader import NEIGHBOURS, NewTokens, Reader, TextMemory
from .settings import EditorSettings

DISTANCES = 128  # with a bias of their own; all longer ones share the last
RECENT = 4  # words of the thinking token, whose other mentions a glance can find
OFFSETS = 4  # and how far after such a mention
FEATURE_WEIGHT = 0.5  # beside the token's own vector
# A parameter that is multiplied by a gain learns that much faster.
QUERY_GAIN = 2
MATCH_GAIN = 4
DISTANCE_GAIN = 8
WRITE_GAIN = 0.1
COPY_GAIN = 4


@dataclass(frozen=True)
class GlanceMemory(KeyValueMemory, TextMemory):
    glance_inputs: Tensor  # [..., width], which the next three tokens mix in
    contexts: Tensor  # c: [..., width]


class Glance(nn.Module):
    """It copies from the text and chooses wordings, as a short answer or a long one needs.

    It runs once for a token and not once for an action, so most of the weights are here.
    """

    def __init__(self, settings: EditorSettings, hidden_size: int, answers: int) -> None:
        super().__init__()
        self.heads = heads = settings.heads
        w = settings.width
        inner = heads * settings.head_size
        self.read_token = nn.Linear(hidden_size, w, bias=False)  # T
        self.read_features = nn.Linear(settings.taps * hidden_size, w, bias=False)  # P
        self.neighbours = nn.Linear(NEIGHBOURS * w, w, bias=False)  # N
        self.before_look = FeedForward(w, 2 * w)
        self.key_and_value = nn.Linear(w, 2 * inner, bias=False)
        self.query = nn.Linear(w, inner, bias=False)  # Q
        self.match = nn.Linear(w, heads * RECENT * OFFSETS)  # M
        self.distance_bias = nn.Parameter(torch.zeros(DISTANCES, heads))
        self.mix = nn.Linear(inner, w, bias=False)  # O
        self.after_look = FeedForward(w, 2 * w)
        self.take = nn.Linear(w, 2 * heads)  # how much of each head's two codes is copied
        self.write = nn.Linear(w, hidden_size + answers, bias=False)  # U

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise every second head as an induction head, and all heads to copy a little.

        From few sequences, an editor that does not start by copying learns their answers by heart.
        """
        for layer in (
            self.neighbours,
            self.before_look.contract,
            self.mix,
            self.after_look.contract,
        ):
            layer.weight.mul_(0.3)
        for weight in (*self.match.parameters(), *self.take.parameters(), self.write.weight):
            weight.zero_()
        self.match.bias.view(self.heads, RECENT, OFFSETS)[::2, 0, OFFSETS - 2] = 0.5
        self.take.bias.fill_(0.8 / self.heads)

    def read(
        self, new: NewTokens, features: Tensor, tail: GlanceMemory | None = None
    ) -> GlanceMemory:
        """Encode new tokens. `features`, [batch, new, taps * d], are standardised."""
        inputs = self.read_token(new.vectors).add(
            self.read_features(features), alpha=FEATURE_WEIGHT
        )
        inputs = new.without_padding(inputs)
        state = inputs + self.neighbours(
            new.neighbourhoods(tail.glance_inputs if tail else None, inputs)
        )
        contexts = state + self.before_look(state)
        keys, values = self.key_and_value(norm(contexts)).chunk(2, -1)
        keys = norm(torch.unflatten(keys, -1, (self.heads, -1))).flatten(2)
        return GlanceMemory(
            **vars(new.memory), keys=keys, values=values, glance_inputs=inputs, contexts=contexts
        )

    def forward(
        self, reader: Reader, memory: GlanceMemory, sequences: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The state u of each token at (`sequences`, `positions`), and its change to h."""
        text = AttentionInputs.of(memory, sequences, positions)
        heads = self.heads
        length = text.keys.shape[1]
        u = memory.contexts[sequences, positions]
        normed = norm(u)

        # For induction heads: whether each of the last 4 words is at, or just before, a position.
        words = memory.words[..., None]
        recent = window(
            words, sequences, positions, memory.position_ids[sequences, positions], RECENT
        )
        back = torch.arange(RECENT, device=u.device)[:, None]
        same = (recent == memory.words[sequences, None, :length]) & (text.distance[:, None] > back)
        same = F.pad(text.masked(same.to(u.dtype)), (OFFSETS - 1, 0))
        shifted = [same[..., offset : offset + length] for offset in range(OFFSETS)]
        likeness = torch.stack(shifted, 2).flatten(1, 2)  # [tokens, 16, positions]

        bias = F.embedding(text.distance.clamp(0, DISTANCES - 1), self.distance_bias).mT
        query = norm(self.query(normed).view(len(u), heads, -1))
        scores = text.dot_keys(query * (QUERY_GAIN / query.shape[-1] ** 0.5))
        match = self.match(normed).view(len(u), heads, -1)
        scores = torch.baddbmm(
            scores.add(bias, alpha=DISTANCE_GAIN), match, likeness, alpha=MATCH_GAIN
        )
        p = text.masked(scores, -torch.inf).softmax(-1)  # [tokens, heads, positions]

        u = u + self.mix(text.fetch(p, text.values))
        u = norm(u + self.after_look(u))
        pointers = torch.bmm(self.take(u).view(len(u), 2, heads), p)
        codes = text.times(pointers, text.sequences_of(memory.codes)).view(len(u), 2, 2, -1)
        free, logits = self.write(u).split(
            [reader.answer_directions.shape[1], len(reader.answer_directions)], -1
        )
        copied = COPY_GAIN * (codes[:, 0, 0] + codes[:, 1, 1])
        return u, reader.to_hidden(logits, copied) + free * (WRITE_GAIN * reader.head_scale)
