"""Marks: a short vector on each column of the text, all of which an action updates.

So every statement passes on what it knows at once, and one more action is one more hop. Marks
belong to the token that is thinking. Here columns count back from it: 0 is the token itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .memory import window
from .reader import NEIGHBOURS, NewTokens, TextMemory
from .settings import SLOTS, EditorSettings
from .workspace import norm

LINKS = 4  # of each kind; each carries a quarter of a mark
QUESTION = 12  # the last columns, whose marks are read in full
DISTANCES = 24
# A parameter that is multiplied by a gain learns that much faster.
FORGET_GAIN = 3
DISTANCE_GAIN = 8
COPY_GAIN = 8
_FAINTEST_LINK = -30  # in nats; fainter ones breed denormal numbers, on which a CPU is slow


@dataclass(frozen=True)
class MarkMemory(TextMemory):
    mark_inputs: Tensor
    terms: Tensor  # all that a column adds to any token's actions


class Links(NamedTuple):
    """What all the actions of some tokens share. All but the links are [tokens, columns, ...]."""

    near: Tensor  # within a statement: [tokens, LINKS, to, from]
    mentions: Tensor  # the same, between mentions of a word
    first: Tensor  # the marks before any action
    say: Tensor  # how much of each channel a column tells its statement
    hear: Tensor  # and how much it hears of other mentions
    context: Tensor
    codes: Tensor
    visible: Tensor  # 1, or 0 before the start of the text
    bias: Tensor  # on attention; minus infinity before the start


class Marks(nn.Module):
    def __init__(self, settings: EditorSettings, answers: int) -> None:
        super().__init__()
        self.window = settings.window
        self.size = m = settings.mark_size
        r = 4 * m // 3
        self.reading_size = 3 * r

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        # Once for a column.
        self.read_inputs = linear(2 * settings.code_size, r)
        self.neighbours = linear(NEIGHBOURS * r, r)
        self.expand = nn.Linear(r, 2 * r)
        self.contract = linear(2 * r, r)
        self.terms = nn.Linear(r, 5 * m)
        self.forget = nn.Linear(r, LINKS)
        # For each column and action.
        self.say = linear(m, m)
        self.spread = linear(m, m)
        self.mix = linear(2 * m, 2 * m)
        self.settle = linear(2 * m, m)
        self.send = linear(m, m)
        self.cross = linear(m, m)
        self.join = linear(2 * m, 2 * m)
        self.update = nn.Linear(2 * m, 2 * m)
        # Once for an action.
        self.read_slot = linear(self.reading_size, 2 * m)
        self.source = nn.Parameter(torch.zeros(SLOTS, 2 * m))
        self.target = nn.Parameter(torch.zeros(SLOTS, m))
        self.key = linear(m, LINKS)
        self.distance_bias = nn.Parameter(torch.zeros(DISTANCES, LINKS))
        self.question = linear(QUESTION * m, r)
        self.think = nn.Linear(LINKS * m + r, 2 * r)
        self.aim = nn.Linear(self.reading_size, m + 2)
        self.write = nn.Linear(self.reading_size, answers)

    @torch.no_grad()
    def start(self) -> None:
        """Links reach about three tokens and twelve, and the output is all but unchanged."""
        self.forget.weight.mul_(0.1)
        self.forget.bias.copy_(torch.tensor([1.0, 2.5, 1.0, 2.5]) / FORGET_GAIN)
        self.update.bias[self.size :] += 1
        self.aim.bias[self.size :] = -3
        self.read_slot.weight.mul_(0.1)
        self.source.normal_(std=0.02)  # these two break the symmetry between slots
        self.target.normal_(std=0.02)
        for weight in self.write.parameters():
            weight.zero_()

    def read(
        self,
        new: NewTokens,
        digest: Tensor,
        tail: MarkMemory | None = None,
        kept: Tensor | None = None,
    ) -> MarkMemory:
        """`kept`, [batch, 1, 2 * code size], scales the inputs for dropout."""
        size = digest.shape[-1]
        inputs = torch.cat([new.memory.codes[..., :size] * size**0.5, digest], -1)
        inputs = new.real(self.read_inputs(inputs if kept is None else inputs * kept))
        state = inputs + self.neighbours(
            new.neighbourhoods(tail.mark_inputs if tail else None, inputs)
        )
        state = norm(state + self.contract(F.gelu(self.expand(norm(state)))))
        first, gates, context = self.terms(state).split(
            [self.size, 2 * self.size, 2 * self.size], -1
        )
        forget = F.logsigmoid(FORGET_GAIN * self.forget(state))
        terms = torch.cat([norm(first), gates.sigmoid(), context, forget], -1)
        return MarkMemory(**vars(new.memory), mark_inputs=inputs, terms=terms)

    def links(self, memory: MarkMemory, rows: Tensor, columns: Tensor, length: int) -> Links:
        """Over the last `length` columns of the tokens at (`rows`, `columns`)."""
        m = self.size
        positions = memory.positions[rows, columns]
        names = torch.stack([memory.words, memory.ids + 1], -1)
        terms, codes, names = (
            window(part, rows, columns, positions, length)
            for part in (memory.terms, memory.codes, names)
        )
        first, say, hear, context, forget = terms.split([m, m, m, 2 * m, LINKS], -1)
        back = torch.arange(length, device=terms.device)
        visible = (back <= positions[:, None])[..., None]
        bias = DISTANCE_GAIN * self.distance_bias[back.clamp(max=DISTANCES - 1)]
        return Links(
            self._near(forget.mT, back),
            self._mentions(names.mT, back).to(terms.dtype),
            first,
            say / 2,
            hear * 2,
            context,
            codes,
            visible.to(terms.dtype),
            bias.where(visible, -torch.inf),
        )

    def _near(self, forget: Tensor, back: Tensor) -> Tensor:
        """The product of the forget gates between two columns. Half of the links point each way."""
        through = forget.float().cumsum(-1)
        before = through - forget
        half = LINKS // 2
        to = torch.cat([before[:, :half], -through[:, half:]], 1)
        start = torch.cat([through[:, :half], -before[:, half:]], 1)
        is_later = back < back[:, None]
        barrier = torch.stack([is_later.T, is_later]).repeat_interleave(half, 0)
        barrier = (barrier | (back == back[:, None])) * -1e6
        between = (to[..., None] + barrier).sub_(start[:, :, None])
        return between.clamp(min=_FAINTEST_LINK).exp().to(forget.dtype)

    def _mentions(self, names: Tensor, back: Tensor) -> Tensor:
        """A word's previous mention, its next, all its others, and all others of the very token."""
        is_same = (names[..., None] == names[:, :, None]).float()
        others = is_same * (back != back[:, None]).float()
        same_word = others[:, :1]
        rank = same_word.tril().sum(-1)
        apart = rank[:, :, None] - rank[..., None]  # 1 at the previous mention, and -1 at the next
        beside = same_word * (1.5 - apart.abs()).clamp_(min=0) * (2 * apart)
        others = others / others.sum(-1, keepdim=True).clamp(min=1)
        return torch.cat([beside.relu(), beside.neg().relu(), others], 1)

    def forward(self, marks: Tensor, links: Links, condition: Tensor, openness: Tensor) -> Tensor:
        """One hop: marks spread through their statements, and cross to other mentions.

        `condition`, [tokens, 2 m], comes from the slot that is read, and `openness`, [tokens, m],
        from the one that is written.
        """
        told = _along(links.near, self.say(marks) * links.say)
        context = links.context + condition[:, None].to(marks.dtype)
        mixed = self.mix(torch.cat([marks, told], -1)) + context
        local = norm(marks + self.spread(told) + self.settle(F.gelu(mixed)))
        heard = _along(links.mentions, self.send(local)) * links.hear
        new, gate = self.update(F.gelu(self.join(torch.cat([local, heard], -1)))).chunk(2, -1)
        gate = (gate + openness[:, None].to(gate.dtype)).sigmoid().to(marks.dtype)
        return marks.lerp(norm(local + self.cross(heard) + new).to(marks.dtype), gate)

    def reading(self, marks: Tensor, links: Links) -> tuple[Tensor, Tensor]:
        """What the marks say, [tokens, reading size], and the code of the token pointed at."""
        last = marks[:, :QUESTION] * links.visible[:, :QUESTION]
        question = self.question(F.pad(last, (0, 0, 0, QUESTION - last.shape[1])).flatten(1))
        found = torch.bmm((self.key(marks) + links.bias).softmax(1).mT, marks).flatten(1)
        thought = torch.cat([question, F.gelu(self.think(torch.cat([found, question], -1)))], -1)
        aim, gains = self.aim(thought)[:, None].split([self.size, 2], -1)
        pointer = torch.baddbmm(links.bias[..., :1].mT, aim, marks.mT, alpha=0.5).softmax(-1)
        codes = torch.bmm(pointer, links.codes).view(len(marks), 2, -1)
        return thought, COPY_GAIN * torch.bmm(F.softplus(gains), codes)[:, 0]


def _along(links: Tensor, values: Tensor) -> Tensor:
    """Each link carries its own part of [tokens, columns, m]."""
    by_link = torch.unflatten(values, -1, (LINKS, -1)).transpose(1, 2)
    return (links @ by_link).transpose(1, 2).flatten(2)
