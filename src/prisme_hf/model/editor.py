"""The editor, from top to bottom: a glance, a probe, and then actions that write marks.

`encode_tokens` runs once for every token of a text. For a token that thinks, `thinking.py` calls
`begin`, then `act` for each action, and then `shift`. docs/method.md gives the equations.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .controller import SIGNALS, MarksController
from .features import Features
from .glance import Glance, GlanceMemory
from .marks import MarkedText, MarkMemory, Marks
from .memory import at_positions, position_ids_of, window
from .probe import LabelProbe, TrieProbe
from .reader import Reader, tail_of
from .settings import FIRST_WITH_MARKS, SLOTS, EditorSettings
from .span_probe import SpanProbe
from .spelling import spelling_table
from .thinking import ActionResult, Editor
from .workspace import Workspace

GATE_WINDOW = 32  # tokens, by whose mean features the gate knows the task
_NUMBERS_AT_ONCE = 2**23  # in the links and marks of the tokens that think together
_NUMBERS_OF_A_POINTER = 3072  # for each position of the text


@dataclass(frozen=True)
class EditorMemory(MarkMemory, GlanceMemory):
    own_gate: Tensor  # [..., 1]: a token's term in the logit of its own gate
    later_gates: Tensor  # [..., 1]: and in those of the next tokens, which average it
    # What the probe keeps: a token's term in the logits of the labels, or what `SpanProbe` reads.
    probe_inputs: Tensor


class Trust(NamedTuple):
    """t: the weight of each part in h'."""

    backbone: Tensor
    glance: Tensor
    marks: Tensor
    probe: Tensor


class Reading(NamedTuple):
    """What an action reads out of the marks. Side by side, these are what a slot holds."""

    summary: Tensor  # [tokens, reading size]
    movement: Tensor  # [tokens, 2]: how far the action moved the marks, on average and at most
    code: Tensor  # [tokens, code size]: of the token that the marks point at


class MarksEditor(Editor):
    learns_in_parts = True
    probe: TrieProbe | LabelProbe | SpanProbe | None

    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__(settings)
        self.taps = settings.taps
        d = head_weight.shape[1]
        with head_weight.device:
            self.register_buffer("is_centred", torch.zeros(()))
            self.reader = Reader(settings, head_weight)
            answers = len(self.reader.answer_directions)
            self.relevance = nn.Linear(2 * settings.taps * d, 1)
            self.glance = Glance(settings, d, answers)
            self.marks = Marks(settings, answers)
            self.trust = nn.Parameter(torch.ones(4))  # a `Trust`
            sizes = (settings.width, self.marks.reading_size, settings.controller_size)
            self.controller = MarksController(*sizes)
        if settings.span_vocabulary:
            self.expect_spans(settings.span_vocabulary)
        else:
            self.expect_labels(settings.label_count, settings.label_edges, settings.label_head)
        if settings.looks_back:
            self.expect_prose()
        self.float()
        if not self.trust.is_meta:  # or saved weights are on their way
            self.reader.initialise(head_weight)
            for part in (self.glance, self.marks, self.controller):
                part.reset_parameters()
            for weight in self.relevance.parameters():
                nn.init.zeros_(weight)

    def learn_spellings(self, tokenizer: Any) -> None:
        """Without this, a token is a mention of itself alone."""
        table = spelling_table(tokenizer)
        self.reader.spellings = table.to(self.trust.device)
        self.settings.spelt_tokens = table.shape[1]

    def expect_labels(self, count: int, edges: int = 0, head: bool = False) -> None:
        """In place of any probe that it has."""
        self.settings.span_vocabulary = 0
        self.settings.label_count = count
        self.settings.label_edges = edges
        self.settings.label_head = head and self.settings.prisme_format > FIRST_WITH_MARKS
        taps, d = self.reader.feature_mean.shape
        with self.trust.device:
            if edges:
                self.probe = TrieProbe(taps * d, count, edges, d)
            else:
                self.probe = LabelProbe(taps * d, count) if count else None
            self.marks.expect_labels(count if self.settings.label_head else 0)

    def expect_spans(self, vocabulary: int) -> SpanProbe:
        """In place of any probe that it has."""
        self.expect_labels(0)
        self.settings.span_vocabulary = vocabulary
        with self.trust.device:
            self.probe = SpanProbe(self.settings, self.reader.feature_mean.shape[1])
        return self.probe

    def expect_prose(self) -> None:
        """Prepare its salience to tell facts from the prose between them. No output changes."""
        if self.marks.salience and not self.marks.salience.vote_on_later:
            self.settings.looks_back = True
            with self.trust.device:
                self.marks.salience.look_back()

    def keep_asides(self, keeps: bool = True) -> None:
        """For marks that can read past stray words; see `with_asides_kept`."""
        self.settings.keeps_asides = self.marks.keeps_asides = keeps

    def fit_normalisation(
        self, head_weight: Tensor, ids: Tensor, features: Features, answers: Tensor | None = None
    ) -> None:
        with torch.autocast(features.device.type, enabled=False):
            if not self.is_centred:
                self.reader.fit_normalisation(head_weight, ids, features)
            self.reader.add_answers(head_weight, ids if answers is None else answers)
        self.is_centred.fill_(1)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Copy rank 0's results, because each rank computed them from different sequences.
            for tensor in self.reader.buffers():
                torch.distributed.broadcast(tensor, 0)

    def encode_tokens(
        self,
        head_weight: Tensor,
        ids: Tensor,
        features: Features,
        attention_mask: Tensor,
        starts: Tensor | None = None,
        earlier: EditorMemory | None = None,
        kept: Tensor | None = None,
    ) -> EditorMemory:
        tail = None
        if earlier:
            positions = tail_of(earlier)
            tail = earlier.map(lambda part: at_positions(part, positions))
        position_ids = position_ids_of(attention_mask, starts, tail.position_ids if tail else None)
        new = self.reader(head_weight, ids, position_ids, tail)
        features = self.reader.standardised(features)
        parts = vars(self.glance.read(new, features, tail))
        components = self.reader.principal_components(features)
        parts = parts | vars(self.marks.read(new, components, tail))
        gates = new.without_padding(F.linear(features, self.relevance.weight.view(2, -1)))
        own, later = gates.chunk(2, -1)
        if isinstance(self.probe, SpanProbe):
            states = self.probe.states_of(features, components)
            probed = new.without_padding(self.probe.read(self.reader, head_weight, ids, states))
        elif self.probe:
            probed = new.without_padding(F.linear(features, self.probe.weight))
        else:
            probed = gates[..., :0]
        memory = EditorMemory(**parts, own_gate=own, later_gates=later, probe_inputs=probed)
        return earlier.followed_by(memory) if earlier else memory

    def relevance_of(self, memory: EditorMemory, sequences: Tensor, positions: Tensor) -> Tensor:
        position_ids = memory.position_ids[sequences, positions]
        recent = window(memory.later_gates, sequences, positions, position_ids, GATE_WINDOW)
        pooled = recent[..., 0].sum(1) / (position_ids + 1).clamp(max=GATE_WINDOW)
        return memory.own_gate[sequences, positions, 0] + pooled + self.relevance.bias

    def gate_inputs(
        self, head_weight: Tensor, ids: Tensor, features: Features, attention_mask: Tensor
    ) -> Tensor:
        own = self.reader.standardised(features)
        sums = own.cumsum(1)
        sums = sums - F.pad(sums, (0, 0, GATE_WINDOW, 0))[:, : sums.shape[1]]
        return torch.cat(
            [own, sums / attention_mask.cumsum(1).clamp(1, GATE_WINDOW)[..., None]], -1
        )

    def tokens_at_once(self, length: int) -> int:
        marked = min(length, self.settings.window or length)
        each = 24 * self.marks.size * marked + (32 + 2 * self.settings.label_count) * length
        each += _NUMBERS_OF_A_POINTER * length * isinstance(self.probe, SpanProbe)
        return max(1, _NUMBERS_AT_ONCE * (1 if self.trust.is_cpu else 16) // each)

    def begin(
        self, memory: EditorMemory, sequences: Tensor, positions: Tensor, hidden: Tensor
    ) -> Workspace:
        trust = Trust(*self.trust)
        context, shift = self.glance(self.reader, memory, sequences, positions)
        prepared = (trust.backbone - 1) * hidden + trust.glance * shift
        empty = self.empty_workspace(memory, sequences, positions, hidden)
        if self.probe:
            prepared = prepared + trust.probe * self.probed(memory, empty)
        relevance = self.relevance_of(memory, sequences, positions)
        return replace(empty, prepared=prepared, context=context, relevance=relevance)

    def probed(self, memory: EditorMemory, workspace: Workspace) -> Tensor:
        """The probe's term of h', before trust and the gate: [tokens, d]."""
        assert self.probe
        sequences, positions = workspace.sequence, workspace.cache_position
        if isinstance(self.probe, SpanProbe):
            return self.probe(self.reader, memory, memory.probe_inputs, sequences, positions)
        size = min(memory.length, self.settings.window) if self.settings.window else memory.length
        scores, ids = (
            window(part, sequences, positions, workspace.position, size)
            for part in (memory.probe_inputs, memory.ids[..., None] + 1)
        )
        end_token, ends_inside = self.probe.turn
        is_pooled = (ids > 0) & ((ids == end_token + 1).cumsum(1) <= ends_inside)

        def mean(over: Tensor) -> Tensor:
            return (scores * over).sum(1) / over.sum(1).clamp(min=1)

        if isinstance(self.probe, LabelProbe):
            answers = len(self.reader.answer_directions)
            return (
                self.probe(mean(is_pooled), memory.ids[sequences, positions], answers)
                @ self.reader.answer_directions
            )
        assert workspace.next_edges is not None
        is_prompt = torch.arange(size, device=sequences.device) >= self._written(workspace)[:, None]
        logits = mean(is_pooled & is_prompt[..., None]).float() + self.probe.bias
        return self.probe.spelt(logits, workspace.next_edges)

    def _written(self, workspace: Workspace) -> Tensor:
        """How many of each text's last tokens are the start of a label."""
        assert isinstance(self.probe, TrieProbe) and workspace.next_edges is not None
        return self.probe.written(workspace.next_edges).minimum(workspace.position)

    def empty_workspace(
        self, memory: MarkMemory, sequences: Tensor, positions: Tensor, hidden: Tensor
    ) -> Workspace:
        """With no glance taken, and an open gate."""
        size = self.marks.reading_size + SIGNALS + self.settings.code_size
        position_ids = memory.position_ids[sequences, positions]
        next_edges = None
        if isinstance(self.probe, TrieProbe):
            ids = memory.ids[..., None] + 1
            recent = window(ids, sequences, positions, position_ids, self.settings.label_edges)
            next_edges = self.probe.next_edges(recent[..., 0] - 1)
        return Workspace(
            step=0,
            index=torch.arange(len(sequences), device=sequences.device),
            sequence=sequences,
            cache_position=positions,
            position=position_ids,
            hidden=hidden,
            prepared=hidden[:, :0],
            context=hidden[:, :0],
            relevance=self.trust.new_zeros(len(sequences)),
            slots=self.trust.new_zeros(len(sequences), SLOTS, size),
            total=self.trust.new_zeros(len(sequences), size),
            last_edit=self.trust.new_zeros(len(sequences), size),
            next_edges=next_edges,
        )

    def fixed_terms(self, memory: MarkMemory, workspace: Workspace) -> MarkedText:
        length = None if workspace.marks is None else workspace.marks.shape[1]
        if not self.marks.classify:
            return self.marks.text(memory, workspace.sequence, workspace.cache_position, length)
        # Every token of a label thinks as the prompt's last did, so the label is learned just once.
        back = self._written(workspace)
        text = self.marks.text(memory, workspace.sequence, workspace.cache_position - back, length)
        return text._replace(distance=text.distance + back[:, None])

    def act(
        self, workspace: Workspace, fixed: MarkedText, source: Tensor, target: Tensor
    ) -> ActionResult:
        kind = self.settings.editor
        marks = self.marks
        slots = workspace.slots
        tokens = torch.arange(len(workspace), device=source.device)
        if kind == "recurrent":
            read, embedded = workspace.total, marks.source.mean(0)
        else:
            read, embedded = slots[tokens, source], marks.source[source]
        condition = marks.read_slot(self.reading_of(read).summary) + embedded
        gate_bias = marks.target[target] if kind == "sparse" else marks.target.mean(0, keepdim=True)

        before = fixed.first if workspace.marks is None else workspace.marks
        after = marks(before, fixed, condition, gate_bias)
        salience = fixed.salience.detach()[..., 0]
        moved = (after - before).detach().square().mean(-1) * salience  # [tokens, marked]
        movement = torch.stack([moved.sum(1) / salience.sum(1), moved.amax(1)], 1).sqrt()
        summary, code = marks.reading(after, fixed)

        # The slots add up to the latest reading, so an edit is what this action changed in it.
        total = torch.cat(Reading(summary, movement, code), -1).to(slots.dtype)
        edit = total - workspace.total
        if kind == "sparse":
            slots = slots.index_put((tokens, target), edit, accumulate=True)
        elif kind == "dense":
            slots = slots + edit[:, None] / SLOTS
        now = workspace.at(workspace.step + 1, slots, total, edit, after)
        return ActionResult(now, source, target, moved)

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        marked = self.marked(total, workspace.next_edges)
        return workspace.prepared + Trust(*self.trust).marks * marked

    def marked(self, total: Tensor, next_edges: Tensor | None = None) -> Tensor:
        """The marks' term of h', from their reading, before trust and the gate: [tokens, d]."""
        reading = self.reading_of(total)
        tokens = self.reader.to_hidden(self.marks.write(reading.summary), reading.code)
        if not self.marks.classify:
            return tokens
        assert isinstance(self.probe, TrieProbe) and next_edges is not None
        return tokens + self.probe.spelt(self.marks.classify(reading.summary), next_edges)

    def reading_of(self, slot: Tensor) -> Reading:
        return Reading(*slot.split([self.marks.reading_size, SIGNALS, self.settings.code_size], -1))
