"""The editor. docs/method.md gives these equations, in the same order."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .attention import AttentionInputs, shifted
from .controller import Controller
from .memory import Memory, text_positions
from .routers import Router
from .settings import MAX_BUDGET, SLOTS, EditorSettings
from .start import start_editor, whiten_notes
from .workspace import Workspace, rms, unit

DISTANCES = 128
HIDDEN_WEIGHT = 0.3  # of h, beside the token's own vector
# A parameter that is multiplied by a gain learns that much faster.
QUERY_GAIN = 2
MATCH_GAIN = 4
DISTANCE_GAIN = 8
# Tokens think in chunks of at most this many (token, column) pairs, which bounds memory.
CHUNK_PAIRS = 2**17


class ActionResult(NamedTuple):
    """One action of the tokens that took it."""

    workspace: Workspace  # afterwards
    source: Tensor
    target: Tensor
    attention: Tensor  # [tokens, heads, columns]: the weight with which each note was fetched


class FixedTerms(NamedTuple):
    """What all the actions of some tokens share."""

    text: AttentionInputs
    unit_notes: Tensor  # [rows, w, columns]
    likeness: Tensor  # to the recent notes: [tokens, context window * key window, columns]
    bias: Tensor  # [tokens, heads, columns]; minus infinity where a token cannot see
    head_spans: Tensor  # [heads, heads, 1]: spreads the queries out, and scales them
    tokens: Tensor  # 0, 1, 2, ...


class Editor(nn.Module):
    token_mean: Tensor
    hidden_mean: Tensor
    is_centred: Tensor

    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__()
        self.settings = settings
        d = head_weight.shape[1]
        w = settings.width
        heads = settings.heads
        inner = heads * settings.head_size
        has_slots = settings.editor != "recurrent"

        def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
            return nn.Linear(inputs, outputs, bias, head_weight.device, torch.float32)

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=head_weight.device, dtype=torch.float32)

        self.register_buffer("token_mean", zeros(d))
        self.register_buffer("hidden_mean", zeros(d))
        self.register_buffer("is_centred", zeros())
        self.note_token = linear(d, w)  # A
        self.note_hidden = linear(d, w)  # B
        self.key = linear(settings.key_window * w, inner)  # K
        self.context_hidden = linear(d, w)  # C
        self.context_notes = linear(settings.context_window * w, w)  # X
        self.read_total = linear(w, w)  # S
        self.step = nn.Parameter(zeros(MAX_BUDGET, w))
        if has_slots:
            self.read_slots = linear(2 * w, w)  # R
            self.source = nn.Parameter(zeros(SLOTS, w))
            self.target = nn.Parameter(zeros(SLOTS, w))
        self.query = linear(w, inner)  # Q
        self.match = linear(w, heads * (settings.context_window + 1) * settings.key_window, True)
        self.distance_bias = nn.Parameter(zeros(DISTANCES, heads))
        self.offset = nn.Parameter(zeros(heads, settings.key_window, 1))
        self.gate = linear(w, heads, True)
        self.mix_notes = linear(heads * w, w)  # O
        # Without slots, their parameters go to the feed-forward layer.
        size = 2 * w + (0 if has_slots else round(2 * (w + SLOTS) / 3))
        self.expand = linear(w, 2 * size)
        self.contract = linear(size, w)
        self.write = linear(w, d)  # U
        self.copy_gain = nn.Parameter(zeros())  # gamma
        self.controller = Controller(w, settings.controller_size)
        self.controller.to(self.step.device, torch.float32)
        if not self.step.is_meta:  # or saved weights are on their way
            start_editor(self, head_weight)

    @torch.no_grad()
    def centre(self, head_rows: Tensor, ids: Tensor, hidden: Tensor) -> None:
        """Fix the two means from a sample of training tokens and their states, [tokens, d]."""
        distinct, counts = ids.unique(return_counts=True)
        tokens = head_rows[distinct].float()
        self.token_mean.copy_((tokens * counts[:, None]).sum(0) / len(ids))
        self.hidden_mean.copy_(hidden.float().mean(0))
        self.is_centred.fill_(1)
        with torch.autocast(tokens.device.type, enabled=False):
            whiten_notes(self, rms(tokens - self.token_mean))
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # Copy rank 0's results, because each rank computed them from different rows.
            for tensor in (self.token_mean, self.hidden_mean, self.note_token.weight):
                torch.distributed.broadcast(tensor, 0)

    def note(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """m, from LM-head rows and final states, each [tokens, d]."""
        of_token = self.note_token(self._centred(tokens, self.token_mean))
        of_state = self.note_hidden(self._centred(hidden, self.hidden_mean))
        return of_token.add(of_state, alpha=HIDDEN_WEIGHT)

    def key_of(self, window: Tensor) -> Tensor:
        """From each token's last notes, [tokens, key window, w]."""
        keys = self.key(window.flatten(1).to(self.hidden_mean.dtype))
        return rms(keys.view(-1, self.settings.heads, self.settings.head_size)).flatten(1)

    def memorise(
        self,
        tokens: Tensor,
        hidden: Tensor,
        real: Tensor,
        starts: Tensor | None = None,
        earlier: Memory | None = None,
    ) -> Memory:
        """The `earlier` memory and these tokens, which are LM-head rows: [batch, columns, d]."""
        rows, columns = real.nonzero().unbind(1)
        new = self.note(tokens[rows, columns], hidden[rows, columns])

        def on_grid(vectors: Tensor) -> Tensor:
            grid = vectors.new_zeros(*real.shape, vectors.shape[-1])
            return grid.index_put_((rows, columns), vectors)

        notes = on_grid(new).float()
        positions = text_positions(real, starts, earlier.positions if earlier else None)
        if earlier:
            notes = torch.cat([earlier.notes, notes], 1)
            positions = torch.cat([earlier.positions, positions], 1)
        keyless = Memory(notes[..., :0], notes, positions)
        text, at = keyless.without_gaps(rows, columns + notes.shape[1] - real.shape[1])
        keys = on_grid(self.key_of(text.window(rows, at, self.settings.key_window)))
        return Memory(torch.cat([earlier.keys, keys], 1) if earlier else keys, notes, positions)

    def begin(self, memory: Memory, rows: Tensor, columns: Tensor, hidden: Tensor) -> Workspace:
        """The workspaces of the tokens at (`rows`, `columns`), whose states are `hidden`."""
        recent = memory.window(rows, columns, self.settings.context_window)
        return self.empty_workspace(recent, hidden, rows, columns, memory.positions[rows, columns])

    def empty_workspace(
        self, recent: Tensor, hidden: Tensor, row: Tensor, column: Tensor, position: Tensor
    ) -> Workspace:
        """c and Z = 0, from each token's last notes, [tokens, context window, w]."""
        states = self._centred(hidden, self.hidden_mean)
        recent = recent.to(states.dtype)
        context = self.context_notes(recent.flatten(1))
        context = context.add(self.context_hidden(states), alpha=HIDDEN_WEIGHT)
        return Workspace(
            step=0,
            index=torch.arange(len(row), device=row.device),
            row=row,
            column=column,
            position=position,
            hidden=hidden,
            recent=unit(recent),
            context=context,
            slots=states.new_zeros(len(row), SLOTS, context.shape[1]),
            total=states.new_zeros(context.shape),
            last_edit=states.new_zeros(context.shape),
        )

    def fixed_terms(self, workspace: Workspace, text: AttentionInputs) -> FixedTerms:
        """The terms of `like` and `p` that no action changes."""
        settings = self.settings
        device = text.keys.device
        unit_notes = unit(text.notes).mT
        # Where else does the text mention each recent token? It is never compared with itself.
        back = torch.arange(settings.context_window, device=device)[:, None]
        likeness = text.times(workspace.recent, unit_notes) * (text.distance[:, None] != back)
        likeness = shifted(text.masked(likeness), settings.key_window, later=True).flatten(1, 2)
        bias = F.embedding(text.distance.clamp(0, DISTANCES - 1), self.distance_bias).mT
        bias = text.masked(DISTANCE_GAIN * bias, -torch.inf)
        # Each head's query fills its own span of a full-length vector, so that one product serves
        # all heads. At these sizes that beats a product per head.
        head_spans = torch.eye(settings.heads, device=device, dtype=text.keys.dtype)[..., None]
        head_spans = head_spans * (QUERY_GAIN / settings.head_size**0.5)
        tokens = torch.arange(len(workspace), device=device)
        return FixedTerms(text, unit_notes, likeness, bias, head_spans, tokens)

    def act(
        self, workspace: Workspace, fixed: FixedTerms, source: Tensor, target: Tensor
    ) -> ActionResult:
        """One action: read a slot, look once into the text, write a slot."""
        kind = self.settings.editor
        slots = workspace.slots
        tokens = fixed.tokens
        u = workspace.context + self.read_total(workspace.total) + self.step[workspace.step]
        if kind == "sparse":
            pair = torch.cat([slots[tokens, source], slots[tokens, target]], -1)
            u = u + self.read_slots(pair) + self.source[source] + self.target[target]
        elif kind == "dense":  # one u for each slot as the target: [tokens, 16, w]
            pairs = torch.cat([slots[tokens, source, None].expand_as(slots), slots], -1)
            each = self.read_slots(pairs) + (u + self.source[source])[:, None] + self.target
            u = each.mean(1)
        edit, attention = self._look(rms(u), workspace.last_edit, fixed)
        if kind == "dense":
            writes = edit[:, None] + self.feed_forward(each + edit[:, None])
            slots = slots + writes / SLOTS
            edit = writes.mean(1)
        else:
            edit = edit + self.feed_forward(u + edit)
            if kind == "sparse":
                slots = slots.index_put((tokens, target), edit.to(slots.dtype), accumulate=True)
        after = workspace.at(workspace.step + 1, slots, workspace.total + edit, edit)
        return ActionResult(after, source, target, attention)

    def _look(self, u: Tensor, last_edit: Tensor, fixed: FixedTerms) -> tuple[Tensor, Tensor]:
        """The edit before its feed-forward layer, and the weight that each note has in it."""
        heads = self.settings.heads
        window = self.settings.key_window
        text = fixed.text
        # Where does the text mention the thing just written?
        to_edit = text.masked(text.times(unit(last_edit)[:, None], fixed.unit_notes))
        like = torch.cat([fixed.likeness, shifted(to_edit[:, 0], window, later=True)], 1)

        query = rms(self.query(u).view(len(u), 1, heads, -1)) * fixed.head_spans
        scores = text.times(query.flatten(2), text.keys.mT) + fixed.bias  # [tokens, heads, columns]
        match = self.match(u).view(len(u), heads, -1)
        p = torch.baddbmm(scores, match, like, alpha=MATCH_GAIN).softmax(-1)

        # A head may fetch a note from earlier in the window that it attends to.
        attention = text.masked((shifted(p, window, later=False) * self.offset).sum(2))
        fetched = text.times(attention, text.notes)  # r: [tokens, heads, w]
        edit = (self.gate(u)[..., None] * fetched).sum(1)
        return edit + self.mix_notes(fetched.flatten(1)), attention

    def feed_forward(self, state: Tensor) -> Tensor:
        gate, signal = self.expand(rms(state)).chunk(2, -1)
        return self.contract(F.silu(gate) * signal)

    def shift(self, total: Tensor) -> Tensor:
        """h' - h."""
        state = rms(total)
        return self.write(state) + self.copy_gain * F.linear(state, self.note_token.weight.T)

    def read_out(self, workspace: Workspace) -> Tensor:
        """h'."""
        if workspace.step == 0:
            return workspace.hidden
        return (workspace.hidden + self.shift(workspace.total)).to(workspace.hidden.dtype)

    def actions(
        self, memory: Memory, workspace: Workspace, router: Router, budget: int
    ) -> Iterator[ActionResult]:
        """Action after action. A token that stops leaves the batch, and costs nothing more."""
        fixed = None
        while workspace.step < budget:
            source, target, acts = router.route(workspace, budget)
            if acts is not None and not acts.all():
                going = acts.nonzero()[:, 0]
                if not len(going):
                    return
                workspace = workspace.select(going)
                source = source[going]
                target = target[going]
                fixed = None
            if fixed is None:
                text = AttentionInputs.of(memory, workspace.row, workspace.column)
                fixed = self.fixed_terms(workspace, text)
            result = self.act(workspace, fixed, source, target)
            workspace = result.workspace
            yield result

    def think(
        self,
        memory: Memory,
        rows: Tensor,
        columns: Tensor,
        hidden: Tensor,
        router: Router,
        budget: int,
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`rows`, `columns`); `rows` is sorted."""
        if not len(rows):  # a chunk of nothing but padding
            return hidden, torch.zeros_like(rows)
        memory, columns = memory.without_gaps(rows, columns)
        whole = self.begin(memory, rows, columns, hidden)

        def spend(workspace: Workspace) -> tuple[Tensor, Tensor]:
            total = workspace.total
            actions = torch.zeros_like(workspace.index)
            for result in self.actions(memory, workspace, router, budget):
                now = result.workspace
                at = now.index - workspace.index[0]
                total = total.index_copy(0, at, now.total)
                actions = actions.index_fill(0, at, now.step)
            return total, actions

        chunks = whole.split(max(1, CHUNK_PAIRS // memory.notes.shape[1]))
        if len(chunks) > 1 and torch.is_grad_enabled():
            spent = [checkpoint(spend, chunk, use_reentrant=False) for chunk in chunks]
        else:
            spent = [spend(chunk) for chunk in chunks]
        total, actions = (torch.cat(parts) for parts in zip(*spent, strict=True))
        acted = actions.nonzero()[:, 0]
        edited = (hidden[acted] + self.shift(total[acted])).to(hidden.dtype)
        return hidden.index_copy(0, acted, edited), actions

    def _centred(self, vectors: Tensor, mean: Tensor) -> Tensor:
        return rms(vectors.to(mean.dtype) - mean)
