"""The editor, from top to bottom: a glance, a probe, and then actions that write marks.

docs/method.md gives the equations. `thinking.py` has the loop that runs them.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs
from .controller import SIGNALS, MarksController
from .features import Features
from .glance import Glance, GlanceMemory
from .marks import MarkedText, MarkMemory, Marks
from .memory import in_order, text_positions, window
from .probe import LabelProbe, TrieProbe
from .reader import Reader, tail_of
from .settings import SLOTS, EditorSettings
from .spelling import spelling_table
from .thinking import ActionResult, Editor
from .workspace import Workspace

GATE_WINDOW = 32  # tokens, by whose mean features the gate knows the task
_NUMBERS_AT_ONCE = 2**23  # in the links and marks of the tokens that think together


@dataclass(frozen=True)
class EditorMemory(MarkMemory, GlanceMemory):
    cues: Tensor  # [..., 2]: a token's evidence for its own gate, and for later tokens'
    label_scores: Tensor  # [..., labels]


class MarksEditor(Editor):
    learns_in_parts = True
    probe: TrieProbe | LabelProbe | None

    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__(settings)
        self.taps = settings.taps
        d = head_weight.shape[1]
        with head_weight.device:
            self.register_buffer("is_centred", torch.zeros(()))
            self.reader = Reader(settings, head_weight)
            answers = len(self.reader.dual)
            self.relevance = nn.Linear(2 * settings.taps * d, 1)
            self.glance = Glance(settings, d, answers)
            self.marks = Marks(settings, answers)
            self.trust = nn.Parameter(torch.ones(4))  # in h, the glance, the marks and the probe
            sizes = (settings.width, self.marks.reading_size, settings.controller_size)
            self.controller = MarksController(*sizes)
        self.expect_labels(settings.label_count, settings.label_edges)
        self.float()
        if not self.trust.is_meta:  # or saved weights are on their way
            self.reader.start(head_weight)
            for part in (self.glance, self.marks, self.controller):
                part.start()
            for weight in self.relevance.parameters():
                nn.init.zeros_(weight)

    def learn_spellings(self, tokenizer: Any) -> None:
        """Without this, a token is a mention of itself alone."""
        table = spelling_table(tokenizer)
        self.reader.spellings = table.to(self.trust.device)
        self.settings.spelt_tokens = table.shape[1]

    def expect_labels(self, count: int, edges: int = 0) -> None:
        self.settings.label_count = count
        self.settings.label_edges = edges
        taps, d = self.reader.feature_mean.shape
        with self.trust.device:
            if edges:
                self.probe = TrieProbe(taps * d, count, edges, d)
            else:
                self.probe = LabelProbe(taps * d, count) if count else None

    def fit_normalisation(
        self, head_rows: Tensor, ids: Tensor, features: Features, answers: Tensor | None = None
    ) -> None:
        with torch.autocast(features.device.type, enabled=False):
            if not self.is_centred:
                self.reader.fit_normalisation(head_rows, ids, features)
            self.reader.add_answers(head_rows, ids if answers is None else answers)
        self.is_centred.fill_(1)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Copy rank 0's results, because each rank computed them from different rows.
            for tensor in self.reader.buffers():
                torch.distributed.broadcast(tensor, 0)

    def encode_tokens(
        self,
        head_rows: Tensor,
        ids: Tensor,
        features: Features,
        real: Tensor,
        starts: Tensor | None = None,
        earlier: EditorMemory | None = None,
        kept: Tensor | None = None,
    ) -> EditorMemory:
        tail = None
        if earlier:
            columns = tail_of(earlier)
            tail = earlier.map(lambda part: in_order(part, columns))
        positions = text_positions(real, starts, tail.positions if tail else None)
        new = self.reader(head_rows, ids, positions, tail)
        features = self.reader.standardised(features)
        parts = vars(self.glance.read(new, features, tail))
        parts = parts | vars(self.marks.read(new, self.reader.digest(features), tail))
        cues = new.real(F.linear(features, self.relevance.weight.view(2, -1)))
        scores = new.real(F.linear(features, self.probe.weight)) if self.probe else cues[..., :0]
        memory = EditorMemory(**parts, cues=cues, label_scores=scores)
        return earlier.followed_by(memory) if earlier else memory

    def relevance_of(self, memory: EditorMemory, rows: Tensor, columns: Tensor) -> Tensor:
        positions = memory.positions[rows, columns]
        cues = window(memory.cues, rows, columns, positions, GATE_WINDOW)
        pooled = cues[..., 1].sum(1) / (positions + 1).clamp(max=GATE_WINDOW)
        return cues[:, 0, 0] + pooled + self.relevance.bias

    def gate_inputs(
        self, head_rows: Tensor, ids: Tensor, features: Features, real: Tensor
    ) -> Tensor:
        own = self.reader.standardised(features)
        sums = own.cumsum(1)
        sums = sums - F.pad(sums, (0, 0, GATE_WINDOW, 0))[:, : sums.shape[1]]
        return torch.cat([own, sums / real.cumsum(1).clamp(1, GATE_WINDOW)[..., None]], -1)

    def tokens_at_once(self, columns: int) -> int:
        marked = min(columns, self.settings.window or columns)
        each = 24 * self.marks.size * marked + (32 + 2 * self.settings.label_count) * columns
        return max(1, _NUMBERS_AT_ONCE * (1 if self.trust.is_cpu else 16) // each)

    def begin(
        self, memory: EditorMemory, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> Workspace:
        text = AttentionInputs.of(memory, rows, columns)
        context, shift = self.glance(self.reader, memory, text, rows, columns)
        prepared = (self.trust[0] - 1) * hidden + self.trust[1] * shift
        if self.probe:
            prepared = prepared + self.trust[3] * self.probed(memory, rows, columns)
        relevance = self.relevance_of(memory, rows, columns)
        empty = self.empty_workspace(memory, rows, columns, hidden)
        return replace(empty, prepared=prepared, context=context, relevance=relevance)

    def probed(self, memory: EditorMemory, rows: Tensor, columns: Tensor) -> Tensor:
        """The probe's own answer, as a final state."""
        assert self.probe
        positions = memory.positions[rows, columns]
        size = min(memory.length, self.settings.window) if self.settings.window else memory.length
        scores, ids = (
            window(part, rows, columns, positions, size)
            for part in (memory.label_scores, memory.ids[..., None] + 1)
        )
        end_token, ends_inside = self.probe.turn
        is_pooled = (ids > 0) & ((ids == end_token + 1).cumsum(1) <= ends_inside)

        def mean(over: Tensor) -> Tensor:
            return (scores * over).sum(1) / over.sum(1).clamp(min=1)

        if isinstance(self.probe, LabelProbe):
            answers = len(self.reader.dual)
            return (
                self.probe(mean(is_pooled), memory.ids[rows, columns], answers) @ self.reader.dual
            )
        written, next_edges = self.probe.locate(ids[..., 0] - 1)
        is_prompt = torch.arange(size, device=rows.device) >= written[:, None]
        return self.probe(mean(is_pooled & is_prompt[..., None]), next_edges)

    def empty_workspace(
        self, memory: MarkMemory, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> Workspace:
        """With no glance taken, and an open gate."""
        size = self.marks.reading_size + SIGNALS + self.settings.code_size
        return Workspace(
            step=0,
            index=torch.arange(len(rows), device=rows.device),
            row=rows,
            column=columns,
            position=memory.positions[rows, columns],
            hidden=hidden,
            prepared=hidden[:, :0],
            context=hidden[:, :0],
            relevance=self.trust.new_zeros(len(rows)),
            slots=self.trust.new_zeros(len(rows), SLOTS, size),
            total=self.trust.new_zeros(len(rows), size),
            last_edit=self.trust.new_zeros(len(rows), size),
        )

    def fixed_terms(self, memory: MarkMemory, workspace: Workspace) -> MarkedText:
        length = None if workspace.marks is None else workspace.marks.shape[1]
        return self.marks.text(memory, workspace.row, workspace.column, length)

    def act(
        self, workspace: Workspace, fixed: MarkedText, source: Tensor, target: Tensor
    ) -> ActionResult:
        kind = self.settings.editor
        marks = self.marks
        slots = workspace.slots
        tokens = torch.arange(len(workspace), device=source.device)
        if kind == "recurrent":
            read, named = workspace.total, marks.source.mean(0)
        else:
            read, named = slots[tokens, source], marks.source[source]
        condition = marks.read_slot(read[:, : marks.reading_size]) + named
        openness = marks.target[target] if kind == "sparse" else marks.target.mean(0, keepdim=True)

        before = fixed.first if workspace.marks is None else workspace.marks
        after = marks(before, fixed, condition, openness)
        salience = fixed.salience.detach()[..., 0]
        moved = (after - before).detach().square().mean(-1) * salience  # [tokens, positions]
        signals = torch.stack([moved.sum(1) / salience.sum(1), moved.amax(1)], 1).sqrt()
        thought, code = marks.reading(after, fixed)

        # The slots add up to the latest reading, so an edit is what this action changed in it.
        total = torch.cat([thought, signals, code], -1).to(slots.dtype)
        edit = total - workspace.total
        if kind == "sparse":
            slots = slots.index_put((tokens, target), edit, accumulate=True)
        elif kind == "dense":
            slots = slots + edit[:, None] / SLOTS
        now = workspace.at(workspace.step + 1, slots, total, edit, after)
        return ActionResult(now, source, target, moved)

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        return workspace.prepared + self.trust[2] * self.marked(total)

    def marked(self, total: Tensor) -> Tensor:
        """The marks' own answer, as a final state."""
        thought, _, code = total.split(
            [self.marks.reading_size, SIGNALS, self.settings.code_size], -1
        )
        return self.reader.written(self.marks.write(thought), code)
