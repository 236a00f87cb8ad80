"""Marks: a short vector on each salient token of the text, all of which an action updates.

An action is one round of message passing: first between nearby tokens, and then between the
mentions of a word. So one more action follows one more link in a chain of facts. Nothing splits the
text into statements: learned forget gates decide how far "nearby" reaches.

Marks belong to the token that is thinking. In shapes, `marked` counts the tokens that get them,
newest first, with padding up to a multiple of `CHUNK`. m is the size of a mark, and r that of the
state from which the first marks are made.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import norm
from .links import CHUNK, NEAR_LINKS, Mentions, Near, phrase_keys
from .reader import NEIGHBOURS, NewTokens, TextMemory
from .salience import LEAST_SALIENCE, REACH, Salience, salience_logits, with_asides_kept
from .settings import SLOTS, EditorSettings

QUESTION = 12  # the last tokens, whose marks are read in full
DISTANCES = 24  # the last so many tokens always get marks, and each has its own read-out bias
READ_HEADS = 4
PHRASE_WORDS = 3
# Under Adam, a parameter that is multiplied by a gain learns that much faster.
DISTANCE_GAIN = 8
FORGET_GAIN = 3
COPY_GAIN = 8
_FAINT_POINTER = -3  # the bias of its gains
# Up to this length, marking every token costs an accelerator less than waiting to hear how many
# are salient.
_CHEAP_ON_AN_ACCELERATOR = 1024


@dataclass(frozen=True)
class MarkMemory(TextMemory):
    mark_inputs: Tensor  # [..., r], which the next three tokens mix in
    terms: Tensor  # `TokenTerms`, side by side so that one gather fetches them: [..., 5 m + 4]
    votes: Tensor  # on salience: [..., 9 or 17]. Format 3 has none


class TokenTerms(NamedTuple):
    """What a token brings to every action. It is computed once, when the token is encoded."""

    first: Tensor  # its mark before any action: [..., m]
    say: Tensor  # a gate on what it sends to its statement: [..., m]
    hear: Tensor  # a gate on what it receives from other mentions: [..., m]
    mix_bias: Tensor  # of the MLP that mixes its statement in: [..., 2 m]
    forget: Tensor  # the logarithms of its forget gates: [..., NEAR_LINKS]


class MarkedText(NamedTuple):
    """The tokens that get marks, as all actions of a token see them: [tokens, marked, ...]."""

    distance: Tensor  # back from the thinking token
    salience: Tensor  # [..., 1], from 0 to 1; 0 on padding
    near: Near
    mentions: Mentions
    first: Tensor  # these four are as in `TokenTerms`
    say: Tensor
    hear: Tensor
    mix_bias: Tensor
    codes: Tensor  # [..., 2 * code size]
    bias: Tensor  # of the read-out's attention: [..., READ_HEADS]


class Marks(nn.Module):
    def __init__(self, settings: EditorSettings, answers: int) -> None:
        super().__init__()
        self.window = settings.window
        self.keeps_asides = settings.keeps_asides
        self.size = m = settings.mark_size
        r = 4 * m // 3
        self.reading_size = 3 * r

        def linear(inputs: int, outputs: int) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias=False)

        # For each token of the text, once: `read`.
        self.read_inputs = linear(2 * settings.code_size, r)
        self.neighbours = linear(NEIGHBOURS * r, r)
        self.expand = nn.Linear(r, 2 * r)
        self.contract = linear(2 * r, r)
        self.terms = nn.Linear(r, 5 * m)
        self.forget = nn.Linear(r, NEAR_LINKS)
        # For each mark, at every action: `forward`.
        self.say = linear(m, m)  # the message to its statement
        self.spread = linear(m, m)  # a residual path for what it receives
        self.mix = linear(2 * m, 2 * m)  # these two are an MLP of the same
        self.settle = linear(2 * m, m)
        self.send = linear(m, m)  # the message to other mentions
        self.cross = linear(m, m)  # a residual path for what it receives
        self.join = linear(2 * m, 2 * m)  # these two are an MLP of the same, with an update gate
        self.update = nn.Linear(2 * m, 2 * m)
        # At every action, once: the slots' say in it, and then `reading`.
        self.read_slot = linear(self.reading_size, 2 * m)
        self.source = nn.Parameter(torch.zeros(SLOTS, 2 * m))  # an embedding of the slot read
        self.target = nn.Parameter(torch.zeros(SLOTS, m))  # and of the slot written
        self.key = linear(m, READ_HEADS)
        self.distance_bias = nn.Parameter(torch.zeros(DISTANCES, READ_HEADS))
        self.question = linear(QUESTION * m, r)
        self.think = nn.Linear(READ_HEADS * m + r, 2 * r)
        self.aim = nn.Linear(self.reading_size, m + 2)  # the pointer's query, and its two gains
        self.write = nn.Linear(self.reading_size, answers)  # logits of the common answer tokens
        # Format 3 has no salience and no phrases, and takes the mean over a word's mentions.
        self.has_phrases = settings.prisme_format > 3
        self.salience = Salience(settings.code_size) if settings.prisme_format > 3 else None
        self.classify: nn.Linear | None = None  # logits of whole labels; see `expect_labels`

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Half of the near links reach about three tokens, and half twelve. h is barely changed."""
        self.forget.weight.mul_(0.1)
        self.forget.bias.copy_(torch.tensor([1.0, 2.5, 1.0, 2.5]) / FORGET_GAIN)
        self.update.bias[self.size :] += 1
        self.read_slot.weight.mul_(0.1)
        self.source.normal_(std=0.02)  # these two break the symmetry between slots
        self.target.normal_(std=0.02)
        self.aim.bias[self.size :] = _FAINT_POINTER
        for weight in self.write.parameters():
            weight.zero_()
        if self.salience:
            self.salience.reset_parameters()

    def expect_labels(self, count: int) -> None:
        self.classify = nn.Linear(self.reading_size, count) if count else None
        for weight in self.classify.parameters() if self.classify else ():
            nn.init.zeros_(weight)

    @torch.no_grad()
    def say_only_labels(self) -> None:
        """Silence the two ways in which they give single tokens: `write` and the pointer."""
        for weight in (*self.write.parameters(), self.aim.weight[self.size :]):
            weight.zero_()
        self.aim.bias[self.size :] = 2 * _FAINT_POINTER

    @torch.no_grad()
    def ignore_states(self) -> None:
        """Zero the weights that read the backbone's states, and leave those that read tokens."""
        self.read_inputs.weight[:, self.read_inputs.in_features // 2 :] = 0

    def read(
        self,
        new: NewTokens,
        components: Tensor,
        tail: MarkMemory | None = None,
        kept: Tensor | None = None,
    ) -> MarkMemory:
        """Encode new tokens, given their features' principal `components`, [batch, new, code size].

        `kept`, [batch, 1, 2 * code size], scales the inputs for dropout.
        """
        size = components.shape[-1]
        inputs = torch.cat([new.memory.codes[..., :size] * size**0.5, components], -1)
        inputs = new.without_padding(self.read_inputs(inputs if kept is None else inputs * kept))
        state = inputs + self.neighbours(
            new.neighbourhoods(tail.mark_inputs if tail else None, inputs)
        )
        state = norm(state + self.contract(F.gelu(self.expand(norm(state)))))
        first, gates, mix_bias = self.terms(state).split(
            [self.size, 2 * self.size, 2 * self.size], -1
        )
        forget = F.logsigmoid(FORGET_GAIN * self.forget(state))
        say, hear = gates.sigmoid().chunk(2, -1)
        terms = torch.cat(TokenTerms(norm(first), say, hear, mix_bias, forget), -1)
        votes = self.salience(new, tail) if self.salience else inputs[..., :0]
        return MarkMemory(**vars(new.memory), mark_inputs=inputs, terms=terms, votes=votes)

    def select(
        self, memory: MarkMemory, sequences: Tensor, positions: Tensor, length: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The distance and the salience of the tokens that get marks, both [tokens, marked].

        Those are the ones that the thinking token can see and that are not too faint, in their
        order. By default their number, `length`, is the fewest chunks that hold them all.
        """
        reach = min(memory.length, self.window) if self.window else memory.length
        back = torch.arange(_in_whole_chunks(reach), device=sequences.device)
        is_selected = (back <= memory.position_ids[sequences, positions, None]) & (back < reach)
        salience = is_selected.float()
        if self.salience:
            at = (positions[:, None] - back).clamp(min=0)
            logits = salience_logits(memory.votes, memory.position_ids)
            learned = logits[sequences[:, None], at].sigmoid()
            # The last tokens count in full, since those that would vote on them are yet to come.
            learned = learned.where(back >= REACH, 1)
            if self.keeps_asides:
                learned = with_asides_kept(learned, is_selected)
            salience = salience * learned
            is_selected = is_selected & ((salience > LEAST_SALIENCE) | (back < DISTANCES))
        if length is None and (sequences.is_cpu or reach > _CHEAP_ON_AN_ACCELERATOR):
            # `item` and `shape`, unlike `int` and `len`, stay symbolic when this is traced.
            length = _in_whole_chunks(is_selected.sum(1).max().item())
        last_if_unselected = back.where(is_selected, back + back.shape[0])
        length = back.shape[0] if length is None else length
        distance = last_if_unselected.topk(length, largest=False).indices
        return distance, (salience * is_selected).gather(1, distance)

    def text(
        self, memory: MarkMemory, sequences: Tensor, positions: Tensor, length: int | None = None
    ) -> MarkedText:
        """For the tokens at (`sequences`, `positions`). `length` is as in `select`."""
        m = self.size
        distance, salience = self.select(memory, sequences, positions, length)
        attention_mask = salience > 0
        at = sequences[:, None] * memory.length + (positions[:, None] - distance).clamp(min=0)
        packed = F.embedding(at, memory.terms.flatten(0, 1))
        terms = TokenTerms(*packed.split([m, m, m, 2 * m, NEAR_LINKS], -1))
        weight = salience[..., None].to(packed.dtype)
        bias = DISTANCE_GAIN * self.distance_bias[distance.clamp(max=DISTANCES - 1)]
        bias = bias + salience.where(attention_mask, 1).log()[..., None]
        # Salience scales all that a token does, so leaving out a faint one changes next to nothing.
        return MarkedText(
            distance,
            weight,
            Near.of(terms.forget * weight),
            Mentions.of(self._mention_keys(memory, at) * attention_mask, salience),
            terms.first,
            terms.say * (weight / 2),
            terms.hear * 2,
            terms.mix_bias,
            F.embedding(at, memory.codes.flatten(0, 1)),
            bias.where(attention_mask[..., None], -torch.inf),
        )

    def _mention_keys(self, memory: MarkMemory, at: Tensor) -> Tensor:
        """Positions with equal keys are linked: [kinds, tokens, marked], in `heard`'s order.

        Words come first, and 0 links nothing. `at`, [tokens, marked], indexes the flattened memory.
        """
        words = memory.words.flatten()
        if not self.has_phrases:
            return torch.stack([words[at], memory.ids.flatten()[at] + 1])
        phrase = [words[at]]
        position = memory.position_ids.flatten()[at]
        for _ in range(PHRASE_WORDS - 1):
            pieces = memory.pieces.flatten()[at]
            position = position - pieces
            at = (at - pieces).clamp(min=0)
            phrase.append(words[at] * (position >= 0))
        return torch.stack(phrase_keys(phrase))

    def forward(
        self, marks: Tensor, text: MarkedText, condition: Tensor, gate_bias: Tensor
    ) -> Tensor:
        """One hop: marks spread through their statements, and cross to other mentions.

        `marks` is [tokens, marked, m]. `condition`, [tokens, 2 m], comes from the slot that is
        read. `gate_bias`, [tokens, m], comes from the one that is written, and biases the update.
        """
        told = text.near(self.say(marks) * text.say)
        bias = text.mix_bias + condition[:, None].to(marks.dtype)
        mixed = self.mix(torch.cat([marks, told], -1)) + bias
        local = norm(marks + self.spread(told) + self.settle(F.gelu(mixed)))
        heard = self.heard(self.send(local), text.mentions) * text.hear
        new, gate = self.update(F.gelu(self.join(torch.cat([local, heard], -1)))).chunk(2, -1)
        gate = (gate + gate_bias[:, None].to(gate.dtype)).sigmoid().to(marks.dtype)
        return marks.lerp(norm(local + self.cross(heard) + new).to(marks.dtype), gate)

    def heard(self, sent: Tensor, mentions: Mentions) -> Tensor:
        """What each position receives of `sent`. Each kind of mention has its own channels."""
        values = sent.flatten(0, 1).float()
        if self.has_phrases:
            # The previous mention and the next; then the same word, two words and three words.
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
        """A summary of the marks, [tokens, reading size], and the code of the token pointed at."""
        last = marks[:, :QUESTION] * (text.salience[:, :QUESTION] > 0)
        question = self.question(last.flatten(1))
        found = torch.bmm((self.key(marks) + text.bias).softmax(1).mT, marks).flatten(1)
        summary = torch.cat([question, F.gelu(self.think(torch.cat([found, question], -1)))], -1)
        aim, gains = self.aim(summary)[:, None].split([self.size, 2], -1)
        pointer = torch.baddbmm(text.bias[..., :1].mT, aim, marks.mT, alpha=0.5).softmax(-1)
        codes = torch.bmm(pointer, text.codes).view(len(marks), 2, -1)
        return summary, COPY_GAIN * torch.bmm(F.softplus(gains), codes)[:, 0]


def _in_whole_chunks(length: Any) -> int:
    return (length + CHUNK - 1) // CHUNK * CHUNK
