"""Today's editor, from top to bottom: a glance, a probe, and then actions that write marks.

docs/method.md gives the equations. `thinking.py` has the loop that runs them.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs, Notes
from .controller import SIGNALS, MarksController
from .features import Features
from .layers import FeedForward, norm
from .memory import in_order, round_length, text_positions, window
from .probe import LabelProbe
from .reader import NEIGHBOURS, NewTokens, Reader, TextMemory, tail_of
from .settings import SLOTS, EditorSettings
from .spelling import spelling_table
from .thinking import ActionResult, Editor
from .workspace import Workspace

GATE_WINDOW = 32  # tokens, by whose mean features the gate knows the task
GLANCE_DISTANCES = 128
RECENT = 4  # words of the thinking token, whose other mentions a glance can find
OFFSETS = 4  # and how far after such a mention
FEATURE_WEIGHT = 0.5  # beside the token's own vector
LINKS = 4  # of each kind; each carries a quarter of a mark
QUESTION = 12  # the last columns, whose marks are read in full
MARK_DISTANCES = 24
# A parameter that is multiplied by a gain learns that much faster.
QUERY_GAIN = 2
MATCH_GAIN = 4
DISTANCE_GAIN = 8
WRITE_GAIN = 0.1
FORGET_GAIN = 3
GLANCE_COPY_GAIN = 4
MARK_COPY_GAIN = 8
_FAINTEST_LINK = -30  # in nats; fainter ones breed denormal numbers, on which a CPU is slow
_NUMBERS_AT_ONCE = 2**23  # in the links and marks of the tokens that think together


@dataclass(frozen=True)
class GlanceMemory(Notes, TextMemory):
    glance_inputs: Tensor
    contexts: Tensor  # c: [..., w]


@dataclass(frozen=True)
class MarkMemory(TextMemory):
    mark_inputs: Tensor
    terms: Tensor  # all that a column adds to any token's actions


@dataclass(frozen=True)
class EditorMemory(MarkMemory, GlanceMemory):
    cues: Tensor  # [..., 2]: a token's evidence for its own gate, and for later tokens'
    label_scores: Tensor  # [..., labels]


class Glance(nn.Module):
    """One wide look at the text, before any action, which copies, labels and words things.

    It is paid for once a token, so most of the weights are here.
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
        self.distance_bias = nn.Parameter(torch.zeros(GLANCE_DISTANCES, heads))
        self.mix = nn.Linear(inner, w, bias=False)  # O
        self.after_look = FeedForward(w, 2 * w)
        self.take = nn.Linear(w, 2 * heads)  # of each head's two codes
        self.write = nn.Linear(w, hidden_size + answers, bias=False)  # U

    @torch.no_grad()
    def start(self) -> None:
        """Half of its heads look at what followed the last word before, and all copy faintly.

        From few rows, an editor that does not start by copying learns their answers by heart.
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
        """`features` are standardised."""
        inputs = self.read_token(new.vectors).add(
            self.read_features(features), alpha=FEATURE_WEIGHT
        )
        inputs = new.real(inputs)
        state = inputs + self.neighbours(
            new.neighbourhoods(tail.glance_inputs if tail else None, inputs)
        )
        contexts = state + self.before_look(state)
        keys, values = self.key_and_value(norm(contexts)).chunk(2, -1)
        keys = norm(torch.unflatten(keys, -1, (self.heads, -1))).flatten(2)
        return GlanceMemory(
            **vars(new.memory), keys=keys, notes=values, glance_inputs=inputs, contexts=contexts
        )

    def forward(
        self,
        reader: Reader,
        memory: GlanceMemory,
        text: AttentionInputs,
        rows: Tensor,
        columns: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The state u of each token at (`rows`, `columns`), and its change to h."""
        heads = self.heads
        length = text.keys.shape[1]
        u = memory.contexts[rows, columns]
        normed = norm(u)

        # Where else does the text mention each recent word? It is never compared with itself.
        words = memory.words[..., None]
        recent = window(words, rows, columns, memory.positions[rows, columns], RECENT)
        back = torch.arange(RECENT, device=u.device)[:, None]
        same = (recent == memory.words[rows, None, :length]) & (text.distance[:, None] > back)
        same = F.pad(text.masked(same.to(u.dtype)), (OFFSETS - 1, 0))
        likeness = same.unfold(-1, OFFSETS, 1).mT.flatten(1, 2)  # [tokens, 16, columns]

        bias = F.embedding(text.distance.clamp(0, GLANCE_DISTANCES - 1), self.distance_bias).mT
        query = norm(self.query(normed).view(len(u), heads, -1))
        scores = text.dot_keys(query * (QUERY_GAIN / query.shape[-1] ** 0.5))
        match = self.match(normed).view(len(u), heads, -1)
        scores = torch.baddbmm(
            scores.add(bias, alpha=DISTANCE_GAIN), match, likeness, alpha=MATCH_GAIN
        )
        p = text.masked(scores, -torch.inf).softmax(-1)  # [tokens, heads, columns]

        u = u + self.mix(text.fetch(p, text.notes))
        u = norm(u + self.after_look(u))
        pointers = torch.bmm(self.take(u).view(len(u), 2, heads), p)
        codes = text.times(pointers, text.rows_of(memory.codes)).view(len(u), 2, 2, -1)
        free, logits = self.write(u).split([reader.dual.shape[1], len(reader.dual)], -1)
        copied = GLANCE_COPY_GAIN * (codes[:, 0, 0] + codes[:, 1, 1])
        return u, reader.written(logits, copied) + free * (WRITE_GAIN * reader.head_scale)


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
    """A short vector on each column of the text, all of which an action updates.

    So every statement passes on what it knows at once, and one more action is one more hop. Marks
    belong to the token that is thinking. Here columns count back from it: 0 is the token itself.
    """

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
        self.distance_bias = nn.Parameter(torch.zeros(MARK_DISTANCES, LINKS))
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
        bias = DISTANCE_GAIN * self.distance_bias[back.clamp(max=MARK_DISTANCES - 1)]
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
        return thought, MARK_COPY_GAIN * torch.bmm(F.softplus(gains), codes)[:, 0]


def _along(links: Tensor, values: Tensor) -> Tensor:
    """Each link carries its own part of [tokens, columns, m]."""
    by_link = torch.unflatten(values, -1, (LINKS, -1)).transpose(1, 2)
    return (links @ by_link).transpose(1, 2).flatten(2)


class MarksEditor(Editor):
    learns_in_parts = True
    probe: LabelProbe | None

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
        self.expect_labels(settings.label_count)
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

    def expect_labels(self, count: int) -> None:
        self.settings.label_count = count
        with self.trust.device:
            self.probe = LabelProbe(self.reader.feature_mean.numel(), count) if count else None

    def centre(
        self, head_rows: Tensor, ids: Tensor, features: Features, answers: Tensor | None = None
    ) -> None:
        with torch.autocast(features.device.type, enabled=False):
            if not self.is_centred:
                self.reader.centre(head_rows, ids, features)
            self.reader.add_answers(head_rows, ids if answers is None else answers)
        self.is_centred.fill_(1)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Copy rank 0's results, because each rank computed them from different rows.
            for tensor in self.reader.buffers():
                torch.distributed.broadcast(tensor, 0)

    def memorise(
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
        marked = min(columns, self.settings.window)
        each = marked * (2 * LINKS * marked + 16 * self.marks.size) + 32 * columns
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
        size = min(memory.length, self.settings.window)
        scores, ids = (
            window(part, rows, columns, positions, size)
            for part in (memory.label_scores, memory.ids[..., None] + 1)
        )
        end_token, ends_inside = self.probe.turn
        is_pooled = (ids > 0) & ((ids == end_token + 1).cumsum(1) <= ends_inside)
        means = (scores * is_pooled).sum(1) / is_pooled.sum(1).clamp(min=1)
        return (
            self.probe(means, memory.ids[rows, columns], len(self.reader.dual)) @ self.reader.dual
        )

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

    def fixed_terms(self, memory: MarkMemory, workspace: Workspace) -> Links:
        if workspace.marks is not None:
            length = workspace.marks.shape[1]
        else:
            # One token's text is the whole memory, which saves asking a device for its length.
            is_alone = len(workspace) == 1 == len(memory.positions)
            longest = memory.length if is_alone else round_length(int(workspace.position.max()) + 1)
            length = min(longest, self.settings.window)
        return self.marks.links(memory, workspace.row, workspace.column, length)

    def act(
        self, workspace: Workspace, fixed: Links, source: Tensor, target: Tensor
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
        moved = ((after - before).detach() * fixed.visible).square().mean(-1)  # [tokens, columns]
        signals = torch.stack([moved.sum(1) / fixed.visible.sum((1, 2)), moved.amax(1)], 1).sqrt()
        thought, code = marks.reading(after, fixed)

        # The slots add up to the latest reading, so an edit is what this action changed in it.
        total = torch.cat([thought, signals, code], -1).to(slots.dtype)
        edit = total - workspace.total
        if kind == "sparse":
            slots = slots.index_put((tokens, target), edit, accumulate=True)
        elif kind == "dense":
            slots = slots + edit[:, None] / SLOTS
        now = workspace.at(workspace.step + 1, slots, total, edit, after)
        return ActionResult(now, source, target, moved.flip(1))

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        return workspace.prepared + self.trust[2] * self.marked(total)

    def marked(self, total: Tensor) -> Tensor:
        """The marks' own answer, as a final state."""
        thought, _, code = total.split(
            [self.marks.reading_size, SIGNALS, self.settings.code_size], -1
        )
        return self.reader.written(self.marks.write(thought), code)
