"""The editor: a reader, and the actions on its memory. docs/method.md gives these equations."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs
from .controller import Controller
from .editor import ActionResult, Editor
from .features import Features
from .ladder import DISTANCE_GAIN, REACH, FeedForward
from .memory import Memory, text_positions, window
from .reader import LadderMemory, Reader
from .settings import MAX_BUDGET, SLOTS, EditorSettings
from .start import start_editor
from .workspace import Workspace, norm

DISTANCES = 128
QUERY_GAIN = 2
MATCH_GAIN = 4


class FixedTerms(NamedTuple):
    text: AttentionInputs
    values: Tensor  # [rows, columns, heads * head size]
    codes: Tensor  # [rows, columns, code size]
    likeness: Tensor  # to the recent tokens: [tokens, context window * offsets, columns]
    bias: Tensor  # [tokens, heads, columns]; minus infinity where a token cannot see
    tokens: Tensor  # 0, 1, 2, ...


class Format2Editor(Editor):
    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__()
        self.settings = settings
        self.taps = settings.taps
        d = head_weight.shape[1]
        w = settings.width
        heads = settings.heads
        inner = heads * settings.head_size
        has_slots = settings.editor != "recurrent"
        offsets = 2 * settings.key_window - 1
        with head_weight.device:
            self.register_buffer("is_centred", torch.zeros(()))
            self.reader = Reader(settings, d)
            self.relevance = nn.Linear(w, 1)
            self.read_total = nn.Linear(w, w, bias=False)  # S
            self.step = nn.Parameter(torch.zeros(MAX_BUDGET, w))
            if has_slots:
                self.read_slots = nn.Linear(2 * w, w, bias=False)  # R
                self.source = nn.Parameter(torch.zeros(SLOTS, w))
                self.target = nn.Parameter(torch.zeros(SLOTS, w))
            self.query = nn.Linear(w, inner, bias=False)  # Q
            self.match = nn.Linear(w, heads * (settings.context_window + 1) * offsets)  # M
            self.distance_bias = nn.Parameter(torch.zeros(DISTANCES, heads))
            self.mix_values = nn.Linear(inner, w, bias=False)  # O
            # Without slots, their parameters go to the feed-forward layer.
            size = 2 * w + (0 if has_slots else round(2 * (w + SLOTS) / 3))
            self.feed_forward = FeedForward(w, size)
            self.gate = nn.Linear(w, heads + 1)  # on each head's code, and on the one that is held
            self.write = nn.Linear(w, d, bias=False)  # U
            self.copy_gain = nn.Parameter(torch.zeros(()))  # gamma
            self.controller = Controller(w, settings.controller_size)
        self.float()
        if not self.step.is_meta:  # or saved weights are on their way
            start_editor(self, head_weight)

    @torch.no_grad()
    def centre(self, head_rows: Tensor, ids: Tensor, features: Features) -> None:
        with torch.autocast(features.device.type, enabled=False):
            self.reader.centre(head_rows, ids, features)
        self.is_centred.fill_(1)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Copy rank 0's results, because each rank computed them from different rows.
            for tensor in self.reader.buffers():
                torch.distributed.broadcast(tensor, 0)

    def memorise(
        self,
        tokens: Tensor,
        features: Features,
        real: Tensor,
        starts: Tensor | None = None,
        earlier: LadderMemory | None = None,
        kept: Tensor | None = None,
    ) -> LadderMemory:
        positions = text_positions(real, starts, earlier.positions if earlier else None)
        new = self.reader(tokens, features, positions, earlier, kept)
        return earlier.followed_by(new) if earlier else new

    def begin(
        self, memory: LadderMemory, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> Workspace:
        settings = self.settings
        positions = memory.positions[rows, columns]
        codes = self.reader.codes_of(memory)
        context = memory.contexts[rows, columns]
        size = settings.width + settings.code_size
        return Workspace(
            step=0,
            index=torch.arange(len(rows), device=rows.device),
            row=rows,
            column=columns,
            position=positions,
            hidden=hidden,
            recent=window(codes, rows, columns, positions, settings.context_window),
            context=context,
            relevance=self.relevance(norm(context))[:, 0],
            slots=self.step.new_zeros(len(rows), SLOTS, size),
            total=self.step.new_zeros(len(rows), size),
            last_edit=self.step.new_zeros(len(rows), size),
        )

    def begin_step(
        self, past: LadderMemory, token: Tensor, features: Features
    ) -> tuple[Memory, Workspace]:
        column = past.positions[0, -1:] + 1
        # Not a slice, for which the compiler would make one graph for short texts and one for long.
        near = torch.arange(torch.sym_max(0, past.length - REACH), past.length, device=token.device)
        earlier = past.map(lambda part: part.index_select(1, near))
        inputs, codes = self.reader.embed(token[None], features[None])
        memory = past.followed_by(self.reader.climb(inputs, codes, column[None], earlier))
        return memory, self.begin(memory, torch.zeros_like(column), column, features[:, -1])

    def relevance_of(self, memory: LadderMemory) -> Tensor:
        """Of every token: [batch, columns]."""
        return self.relevance(norm(memory.contexts))[..., 0]

    def fixed_terms(self, workspace: Workspace, text: AttentionInputs) -> FixedTerms:
        settings = self.settings
        device = text.keys.device
        values, codes = text.notes.split([text.keys.shape[-1], settings.code_size], -1)
        # Codes are never trained. And a compiled loop takes no two views of one tensor.
        codes = codes.detach().contiguous()
        # Where else does the text mention each recent token? It is never compared with itself.
        back = torch.arange(settings.context_window, device=device)[:, None]
        likeness = text.times(workspace.recent, codes.mT) * (text.distance[:, None] != back)
        likeness = self._around(text.masked(likeness)).flatten(1, 2)
        bias = F.embedding(
            text.distance.clamp(0, DISTANCES - 1), DISTANCE_GAIN * self.distance_bias
        )
        bias = text.masked(bias.mT.contiguous(), -torch.inf)  # or every action would transpose it
        tokens = torch.arange(len(workspace), device=device)
        return FixedTerms(text, values, codes, likeness, bias, tokens)

    def act(
        self, workspace: Workspace, fixed: FixedTerms, source: Tensor, target: Tensor
    ) -> ActionResult:
        kind = self.settings.editor
        slots = workspace.slots
        tokens = fixed.tokens
        width = self.settings.width
        thought, held = self._halves(workspace.total)
        # The first action writes the context itself, so that sum(Z) has it from then on.
        opening = workspace.context * (workspace.step == 0)
        u = workspace.context + self.read_total(thought + opening) + self.step[workspace.step]
        if kind == "sparse":
            pair = slots[tokens[:, None], torch.stack([source, target], 1)][..., :width].flatten(1)
            u = u + self.read_slots(pair) + self.source[source] + self.target[target]
        elif kind == "dense":  # one u for each slot as the target: [tokens, 16, w]
            thoughts = slots[..., :width]
            pairs = torch.cat([thoughts[tokens, source, None].expand_as(thoughts), thoughts], -1)
            each = self.read_slots(pairs) + (u + self.source[source])[:, None] + self.target
            u = each.mean(1)
        found, code, attention = self._look(norm(u), held, fixed)
        if kind == "dense":
            writes = (opening + found)[:, None] + self.feed_forward(each + found[:, None])
            writes = torch.cat([writes, code[:, None].expand(-1, SLOTS, -1)], -1)
            slots = slots + writes / SLOTS
            edit = writes.mean(1)
        else:
            edit = torch.cat([opening + found + self.feed_forward(u + found), code], -1)
            if kind == "sparse":
                slots = slots.index_put((tokens, target), edit.to(slots.dtype), accumulate=True)
        after = workspace.at(workspace.step + 1, slots, workspace.total + edit, edit)
        return ActionResult(after, source, target, attention)

    def _look(self, u: Tensor, held: Tensor, fixed: FixedTerms) -> tuple[Tensor, Tensor, Tensor]:
        """What the heads found, the change to the `held` code, and where each head looked."""
        heads = self.settings.heads
        text = fixed.text
        # Where does the text mention the thing that is held?
        to_held = text.masked(text.times(held[:, None], fixed.codes.transpose(1, 2)))
        to_held = self._around(to_held[:, 0])

        query = norm(self.query(u).view(len(u), heads, -1))
        match = MATCH_GAIN * self.match(u).view(len(u), heads, -1)
        # Two products and not one, since the larger part of the likeness needs no gradient.
        recent = fixed.likeness.shape[1]
        scores = torch.baddbmm(fixed.bias, match[..., :recent], fixed.likeness)
        scores += torch.bmm(match[..., recent:], to_held.contiguous())
        scores += text.dot_keys(query * (QUERY_GAIN / self.settings.head_size**0.5))
        p = scores.softmax(-1)  # [tokens, heads, columns]

        found = self.mix_values(text.fetch(p, fixed.values))
        take, drop = self.gate(norm(u + found)).split([heads, 1], -1)
        taken = text.times(torch.bmm(take[:, None], p), fixed.codes)[:, 0]
        return found, taken - drop.sigmoid() * held, p

    def shift(self, total: Tensor) -> Tensor:
        thought, code = self._halves(total)
        copied = F.linear(code, self.reader.coder.T) * self.settings.code_size**0.5
        return self.write(norm(thought)) + self.copy_gain * copied

    def _halves(self, edit: Tensor) -> tuple[Tensor, ...]:
        return edit.split([self.settings.width, self.settings.code_size], -1)

    def _around(self, likeness: Tensor) -> Tensor:
        """[..., columns] to [..., offsets, columns]: at each column, and at its neighbours."""
        side = self.settings.key_window - 1
        return F.pad(likeness, (side, side)).unfold(-1, 2 * side + 1, 1).mT
