"""Marks: a short vector on each salient token of the text, all of which an action updates.

Every statement passes on what it knows at once, so one more action is one more hop. Marks belong to
the token that is thinking, and their positions count back from it: 0 is the token itself.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import norm
from .links import CHUNK, NEAR_LINKS, Mentions, Near, phrase_keys
from .reader import NEIGHBOURS, NewTokens, TextMemory
from .salience import LEAST_SALIENCE, LOOK_AHEAD, Salience, salience_logits
from .settings import SLOTS, EditorSettings

QUESTION = 12  # the last tokens, whose marks are read in full
DISTANCES = 24  # with a bias of their own. The last so many tokens are selected, however faint
READ_HEADS = 4
PHRASE_WORDS = 3
# A parameter that is multiplied by a gain learns that much faster.
DISTANCE_GAIN = 8
FORGET_GAIN = 3
COPY_GAIN = 8
# Up to this length, marking every token costs an accelerator less than waiting to hear how many
# are salient.
_CHEAP_ON_AN_ACCELERATOR = 1024


@dataclass(frozen=True)
class MarkMemory(TextMemory):
    mark_inputs: Tensor  # [..., r]
    terms: Tensor  # [..., 5 m + links]: a first mark, two gates, a context, and the forget gates
    votes: Tensor  # [..., 1 + LOOK_AHEAD] on salience; format 3 has none


class MarkedText(NamedTuple):
    """The tokens that get marks, as all actions of a token see them: [tokens, positions, ...]."""

    distance: Tensor  # back from the thinking token
    salience: Tensor  # [..., 1], from 0 to 1; 0 where a position only pads the others
    near: Near
    mentions: Mentions
    first: Tensor  # the marks before any action
    say: Tensor  # how much of each channel a token tells its statement
    hear: Tensor  # and how much it hears of other mentions
    context: Tensor
    codes: Tensor
    bias: Tensor  # [..., READ_HEADS], on attention


class Marks(nn.Module):
    def __init__(self, settings: EditorSettings, answers: int) -> None:
        super().__init__()
        self.window = settings.window
        self.size = m = settings.mark_size
        r = 4 * m // 3
        self.reading_size = 3 * r

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        # Once for a token of the text.
        self.read_inputs = linear(2 * settings.code_size, r)
        self.neighbours = linear(NEIGHBOURS * r, r)
        self.expand = nn.Linear(r, 2 * r)
        self.contract = linear(2 * r, r)
        self.terms = nn.Linear(r, 5 * m)
        self.forget = nn.Linear(r, NEAR_LINKS)
        # For each mark and action.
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
        self.key = linear(m, READ_HEADS)
        self.distance_bias = nn.Parameter(torch.zeros(DISTANCES, READ_HEADS))
        self.question = linear(QUESTION * m, r)
        self.think = nn.Linear(READ_HEADS * m + r, 2 * r)
        self.aim = nn.Linear(self.reading_size, m + 2)
        self.write = nn.Linear(self.reading_size, answers)
        # Format 3 has no salience and no phrases, and takes the mean over a word's mentions.
        self.has_phrases = settings.prisme_format > 3
        self.salience = Salience(settings.code_size) if settings.prisme_format > 3 else None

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
        if self.salience:
            self.salience.start()

    @torch.no_grad()
    def ignore_states(self) -> None:
        """Zero the weights that read the backbone's states, and leave those that read tokens."""
        self.read_inputs.weight[:, self.read_inputs.in_features // 2 :] = 0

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
        votes = self.salience(new, tail) if self.salience else inputs[..., :0]
        return MarkMemory(**vars(new.memory), mark_inputs=inputs, terms=terms, votes=votes)

    def select(
        self, memory: MarkMemory, rows: Tensor, columns: Tensor, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The distance and the salience of the tokens that get marks, both [tokens, length].

        Those are the ones that the token at (`rows`, `columns`) can see and that are not too faint,
        in their order. By default `length` is the fewest whole chunks that hold them all.
        """
        reach = min(memory.length, self.window) if self.window else memory.length
        back = torch.arange(_in_whole_chunks(reach), device=rows.device)
        is_selected = (back <= memory.positions[rows, columns, None]) & (back < reach)
        salience = is_selected.float()
        if self.salience:
            at = (columns[:, None] - back).clamp(min=0)
            learned = salience_logits(memory.votes)[rows[:, None], at].sigmoid()
            # The last tokens count in full, since those that would vote on them are yet to come.
            salience = salience * learned.where(back >= LOOK_AHEAD, 1)
            is_selected = is_selected & ((salience > LEAST_SALIENCE) | (back < DISTANCES))
        if length is None and (rows.is_cpu or reach > _CHEAP_ON_AN_ACCELERATOR):
            # `item` and `shape`, unlike `int` and `len`, stay symbolic when this is traced.
            length = _in_whole_chunks(is_selected.sum(1).max().item())
        last_if_unselected = back.where(is_selected, back + back.shape[0])
        length = back.shape[0] if length is None else length
        distance = last_if_unselected.topk(length, largest=False).indices
        return distance, (salience * is_selected).gather(1, distance)

    def text(
        self, memory: MarkMemory, rows: Tensor, columns: Tensor, length: int | None = None
    ) -> MarkedText:
        """For the tokens at (`rows`, `columns`). `length` is as in `select`."""
        m = self.size
        distance, salience = self.select(memory, rows, columns, length)
        is_there = salience > 0
        at = rows[:, None] * memory.length + (columns[:, None] - distance).clamp(min=0)
        terms = F.embedding(at, memory.terms.flatten(0, 1))
        first, say, hear, context, forget = terms.split([m, m, m, 2 * m, NEAR_LINKS], -1)
        weight = salience[..., None].to(terms.dtype)
        bias = DISTANCE_GAIN * self.distance_bias[distance.clamp(max=DISTANCES - 1)]
        bias = bias + salience.where(is_there, 1).log()[..., None]
        # Salience scales all that a token does, so leaving out a faint one changes next to nothing.
        return MarkedText(
            distance,
            weight,
            Near.of(forget * weight),
            Mentions.of(self._mention_keys(memory, at) * is_there, salience),
            first,
            say * (weight / 2),
            hear * 2,
            context,
            F.embedding(at, memory.codes.flatten(0, 1)),
            bias.where(is_there[..., None], -torch.inf),
        )

    def _mention_keys(self, memory: MarkMemory, at: Tensor) -> Tensor:
        """[kinds, tokens, positions], at indices into the flattened memory."""
        words = memory.words.flatten()
        if not self.has_phrases:
            return torch.stack([words[at], memory.ids.flatten()[at] + 1])
        phrase = [words[at]]
        position = memory.positions.flatten()[at]
        for _ in range(PHRASE_WORDS - 1):
            pieces = memory.pieces.flatten()[at]
            position = position - pieces
            at = (at - pieces).clamp(min=0)
            phrase.append(words[at] * (position >= 0))
        return torch.stack(phrase_keys(phrase))

    def forward(
        self, marks: Tensor, text: MarkedText, condition: Tensor, openness: Tensor
    ) -> Tensor:
        """One hop: marks spread through their statements, and cross to other mentions.

        `condition`, [tokens, 2 m], comes from the slot that is read, and `openness`, [tokens, m],
        from the one that is written.
        """
        told = text.near(self.say(marks) * text.say)
        context = text.context + condition[:, None].to(marks.dtype)
        mixed = self.mix(torch.cat([marks, told], -1)) + context
        local = norm(marks + self.spread(told) + self.settle(F.gelu(mixed)))
        heard = self.heard(self.send(local), text.mentions) * text.hear
        new, gate = self.update(F.gelu(self.join(torch.cat([local, heard], -1)))).chunk(2, -1)
        gate = (gate + openness[:, None].to(gate.dtype)).sigmoid().to(marks.dtype)
        return marks.lerp(norm(local + self.cross(heard) + new).to(marks.dtype), gate)

    def heard(self, sent: Tensor, mentions: Mentions) -> Tensor:
        """Each kind of link between mentions carries its own channels of `sent`."""
        values = sent.flatten(0, 1).float()
        if self.has_phrases:
            sixth = self.size // 6
            sizes = [sixth, sixth, self.size - 4 * sixth, sixth, sixth]
            earlier, later, *others = values.split(sizes, -1)
            pooled = [mentions.strongest(part, kind) for kind, part in enumerate(others)]
        else:
            earlier, later, *others = values.chunk(4, -1)
            pooled = [mentions.mean(part, kind) for kind, part in enumerate(others)]
        earlier = mentions.adjacent(earlier, mentions.previous)
        later = mentions.adjacent(later, mentions.next)
        return torch.cat([earlier, later, *pooled], -1).view_as(sent).to(sent.dtype)

    def reading(self, marks: Tensor, text: MarkedText) -> tuple[Tensor, Tensor]:
        """What the marks say, [tokens, reading size], and the code of the token pointed at."""
        last = marks[:, :QUESTION] * (text.salience[:, :QUESTION] > 0)
        question = self.question(last.flatten(1))
        found = torch.bmm((self.key(marks) + text.bias).softmax(1).mT, marks).flatten(1)
        thought = torch.cat([question, F.gelu(self.think(torch.cat([found, question], -1)))], -1)
        aim, gains = self.aim(thought)[:, None].split([self.size, 2], -1)
        pointer = torch.baddbmm(text.bias[..., :1].mT, aim, marks.mT, alpha=0.5).softmax(-1)
        codes = torch.bmm(pointer, text.codes).view(len(marks), 2, -1)
        return thought, COPY_GAIN * torch.bmm(F.softplus(gains), codes)[:, 0]


def _in_whole_chunks(length: Any) -> int:
    return (length + CHUNK - 1) // CHUNK * CHUNK
