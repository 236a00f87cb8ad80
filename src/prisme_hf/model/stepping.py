"""Decoding at batch 1: the editor's equations for one token that sees one whole text.

Here time goes on calls, not on arithmetic. So there are no masks, modules or batch dimensions, and
what a token's actions share is computed once. Tests hold the result equal to `Editor`'s.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, addmv, mm, mv
from torch.nn import functional as F

from .cache import MemoryLayer
from .editor import DISTANCE_GAIN, DISTANCES, HIDDEN_WEIGHT, MATCH_GAIN, QUERY_GAIN, Editor
from .memory import shifted
from .routers import Router
from .settings import SLOTS
from .workspace import EPSILON, Workspace

_EPSILON = torch.tensor(EPSILON, device="cpu")  # a scalar, which goes with any device
Index = int | Tensor  # the compiler needs a tensor, of one number


class Stepped(NamedTuple):
    noted: Tensor  # the memory, with the new token
    edited: Tensor  # h'
    actions: Tensor  # [1, 1]


class Written(NamedTuple):
    """The part of a workspace that actions change."""

    slots: Tensor  # [16, w]
    total: Tensor
    last_edit: Tensor


class Step:
    """One token, ready to act. `token` is its LM-head row; it and `hidden` are [d]."""

    def __init__(self, editor: Editor, noted: Tensor, token: Tensor, hidden: Tensor) -> None:
        self.editor, self.settings, self.hidden = editor, editor.settings, hidden
        heads, size, column = self.settings.heads, editor.key.out_features, noted.shape[1]
        key_window, context_window = self.settings.key_window, self.settings.context_window

        token, state = _rms(torch.stack([token - editor.token_mean, hidden - editor.hidden_mean]))
        note = mv(editor.note_token.weight, token)
        note = addmv(note, editor.note_hidden.weight, state, alpha=HIDDEN_WEIGHT)
        earlier = noted[0, column + 1 - max(key_window, context_window) :, size:-1]
        window = torch.cat([note[None], earlier.flip(0)])
        key = _rms(mv(editor.key.weight, window[:key_window].view(-1)).view(heads, -1))
        context = mv(editor.context_notes.weight, window[:context_window].view(-1))
        self.context = addmv(context, editor.context_hidden.weight, state, alpha=HIDDEN_WEIGHT)
        entry = torch.cat([key.view(-1), note, noted[0, -1, -1:] + 1])
        self.noted = torch.cat([noted, entry[None, None]], 1)

        self.keys = (
            self.noted[0, :, :size].view(column + 1, heads, -1).permute(1, 2, 0).contiguous()
        )
        self.notes = self.noted[0, :, size:-1]
        self.unit_notes = _unit(self.notes)
        self.recent = self.unit_notes[-context_window:].flip(0)
        self.distance = torch.arange(column, -1, -1, device=note.device)
        elsewhere = self.distance != self.distance[-context_window:, None].flip(0)
        likeness = mm(self.recent, self.unit_notes.T) * elsewhere
        self.likeness = shifted(likeness, key_window, later=True).flatten(0, 1)
        self.bias = editor.distance_bias[self.distance.clamp(max=DISTANCES - 1)].T[:, None]

    def blank(self) -> Written:
        width = len(self.context)
        return Written(*(self.context.new_zeros(size) for size in ((SLOTS, width), width, width)))

    def workspace(self, step: Any, written: Written) -> Workspace:
        """As routers know it: a batch of one."""
        zero, column = self.distance[-1:], self.distance[:1]
        tensors = (self.hidden, self.recent, self.context, *written)
        return Workspace(step, zero, zero, column, column, *(t[None] for t in tensors))

    def act(self, written: Written, step: Index, source: Index, target: Index) -> Written:
        editor, kind, (slots, total, last_edit) = self.editor, self.settings.editor, written
        u = addmv(self.context + _row(editor.step, step), editor.read_total.weight, total)
        if kind == "dense":
            pairs = torch.cat([_row(slots, source).expand_as(slots), slots], 1)
            each = editor.read_slots(pairs) + (u + _row(editor.source, source)) + editor.target
            edit = self._look(each.mean(0), last_edit)
            writes = edit + editor.feed_forward(each + edit)
            return Written(slots + writes / SLOTS, total + writes.mean(0), writes.mean(0))
        if kind == "sparse":
            u = u + _row(editor.source, source) + _row(editor.target, target)
            pair = torch.cat([_row(slots, source), _row(slots, target)])
            u = addmv(u, editor.read_slots.weight, pair)
        edit = self._look(u, last_edit)
        gate, signal = mv(editor.expand.weight, _rms(u + edit)).chunk(2)
        edit = addmv(edit, editor.contract.weight, F.silu(gate) * signal)
        slots = slots.clone()
        if kind == "sparse":
            slots[target] += edit
        return Written(slots, total + edit, edit)

    def read_out(self, total: Tensor) -> Tensor:
        editor, state = self.editor, _rms(total)
        copied = mv(editor.note_token.weight.T, state) * editor.copy_gain
        return (self.hidden + addmv(copied, editor.write.weight, state)).to(self.hidden.dtype)

    def _look(self, u: Tensor, last_edit: Tensor) -> Tensor:
        editor, heads, window = self.editor, self.settings.heads, self.settings.key_window
        u, match, gate = _rms(u), editor.match, editor.gate
        query = _rms(mv(editor.query.weight, u).view(heads, 1, -1))
        gain = QUERY_GAIN / self.settings.head_size**0.5
        scores = torch.baddbmm(self.bias, query, self.keys, beta=DISTANCE_GAIN, alpha=gain)
        to_edit = shifted(mv(self.unit_notes, _unit(last_edit)), window, later=True)
        likeness = torch.cat([self.likeness, to_edit])
        weights = addmv(match.bias, match.weight, u).view(heads, -1)
        p = torch.addmm(scores.view(heads, -1), weights, likeness, alpha=MATCH_GAIN).softmax(1)
        attention = (shifted(p, window, later=False) * editor.offset).sum(1)
        fetched = mm(attention, self.notes)
        copied = mv(fetched.T, addmv(gate.bias, gate.weight, u))
        return addmv(copied, editor.mix_notes.weight, fetched.view(-1))


def can_step(editor: Editor, layer: MemoryLayer) -> bool:
    """Plain inference, after a full window of noted tokens with no padding among them."""
    noted, settings = layer.values, editor.settings
    return (
        not (torch.is_grad_enabled() or torch.is_autocast_enabled(noted.device.type))
        and editor.step.dtype == noted.dtype
        and not layer.keys.shape[1]
        and noted.shape[1] > max(settings.key_window, settings.context_window)
        and noted[0, -1, -1].item() == noted.shape[1] - 1
    )


def think(router: Router, budget: int, noted: Tensor, token: Tensor, hidden: Tensor) -> Stepped:
    step, taken = Step(router.editor, noted, token, hidden), 0
    written = step.blank()
    while taken < budget:
        source, target, acts = router.route(step.workspace(taken, written), budget)
        if acts is not None and not acts:
            break
        written, taken = step.act(written, taken, int(source), int(target)), taken + 1
    edited = step.read_out(written.total) if taken else hidden
    return Stepped(step.noted, edited, step.distance.new_full((1, 1), taken))


def _row(table: Tensor, index: Index) -> Tensor:
    return table[index] if isinstance(index, int) else table[index][0]


def _rms(vectors: Tensor) -> Tensor:
    """`rms` in half its calls."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * torch.addcmul(_EPSILON, length, length, value=1 / vectors.shape[-1]).rsqrt()


def _unit(vectors: Tensor) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=EPSILON)
