"""The equations of format 1, for the editors that were stored with it. Do not change them.

It reads the final state h alone. With e a token's row of the LM head, and both centred:

    value    m = A rms(e) + 0.3 B rms(h)        key  k = rms(K [the last values])
    context  c = 0.3 C rms(h) + X [the last values]
    action   u = c + S sum(Z) + step + R [Z_i, Z_j] + source_i + target_j
             p = softmax(Q u . k + M(u) . likeness of values + bias),  r = p m
             Z_j += gate(u) r + O r, and its SwiGLU
    shift    U rms(sum(Z)) + gamma A^T rms(sum(Z))
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs, KeyValueMemory
from .controller import Controller
from .features import Features
from .layers import rms, unit
from .memory import position_ids_of, window
from .settings import MAX_BUDGET, SLOTS, EditorSettings
from .thinking import ActionResult, Editor
from .workspace import Workspace

DISTANCES = 128
HIDDEN_WEIGHT = 0.3  # of h, beside the token's own vector
# A parameter that is multiplied by a gain learns that much faster.
QUERY_GAIN = 2
MATCH_GAIN = 4
DISTANCE_GAIN = 8


class FixedTerms(NamedTuple):
    """What all the actions of some tokens share."""

    text: AttentionInputs
    unit_values: Tensor  # [sequences, w, positions]
    likeness: Tensor  # to the recent values: [tokens, context window * key window, positions]
    bias: Tensor  # [tokens, heads, positions]; minus infinity where a token cannot see
    head_spans: Tensor  # [heads, heads, 1]: spreads the queries out, and scales them
    tokens: Tensor  # 0, 1, 2, ...


class CountingController(Controller):
    """It is told the step. Format 2 has it too."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__(3 * width + 3, MAX_BUDGET, width, size)

    def sense(
        self, step: int | Tensor, context: Tensor, total: Tensor, last_edit: Tensor
    ) -> Tensor:
        parts = torch.stack([context, total[:, : self.width], last_edit[:, : self.width]], 1)
        features = torch.cat([rms(parts).flatten(1), parts.norm(dim=-1).log1p()], -1)
        return self.read(features) + self.step[step]


class Format1Editor(Editor):
    taps = 1
    token_mean: Tensor
    hidden_mean: Tensor

    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__(settings)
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
        self.controller = CountingController(w, settings.controller_size)
        self.controller.to(self.step.device, torch.float32)

    def note(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        """m, from LM-head rows and final states, each [tokens, d]."""
        of_token = self.note_token(self._centred(tokens, self.token_mean))
        of_state = self.note_hidden(self._centred(hidden, self.hidden_mean))
        return of_token.add(of_state, alpha=HIDDEN_WEIGHT)

    def key_of(self, values: Tensor) -> Tensor:
        """From each token's last values, [tokens, key window, w]."""
        keys = self.key(values.flatten(1).to(self.hidden_mean.dtype))
        return rms(keys.view(-1, self.settings.heads, self.settings.head_size)).flatten(1)

    def encode_tokens(
        self,
        head_weight: Tensor,
        ids: Tensor,
        features: Features,
        attention_mask: Tensor,
        starts: Tensor | None = None,
        earlier: KeyValueMemory | None = None,
        kept: Tensor | None = None,
    ) -> KeyValueMemory:
        sequences, positions = attention_mask.nonzero().unbind(1)
        tokens = head_weight[ids[sequences, positions].to(head_weight.device)].to(features.device)
        new = self.note(tokens, features[sequences, positions, -1])

        def on_grid(vectors: Tensor) -> Tensor:
            grid = vectors.new_zeros(*attention_mask.shape, vectors.shape[-1])
            return grid.index_put_((sequences, positions), vectors)

        values = on_grid(new).float()
        position_ids = position_ids_of(
            attention_mask, starts, earlier.position_ids if earlier else None
        )
        if earlier:
            values = torch.cat([earlier.values, values], 1)
            position_ids = torch.cat([earlier.position_ids, position_ids], 1)
        keyless = KeyValueMemory(position_ids, values[..., :0], values)
        text, at = keyless.without_gaps(
            sequences, positions + values.shape[1] - attention_mask.shape[1]
        )
        last = window(
            text.values, sequences, at, text.position_ids[sequences, at], self.settings.key_window
        )
        keys = on_grid(self.key_of(last))
        return KeyValueMemory(
            position_ids, torch.cat([earlier.keys, keys], 1) if earlier else keys, values
        )

    def begin(
        self, memory: KeyValueMemory, sequences: Tensor, positions: Tensor, hidden: Tensor
    ) -> Workspace:
        position_ids = memory.position_ids[sequences, positions]
        recent = window(
            memory.values, sequences, positions, position_ids, self.settings.context_window
        )
        states = self._centred(hidden, self.hidden_mean)
        recent = recent.to(states.dtype)
        context = self.context_notes(recent.flatten(1))
        context = context.add(self.context_hidden(states), alpha=HIDDEN_WEIGHT)
        return Workspace(
            step=0,
            index=torch.arange(len(sequences), device=sequences.device),
            sequence=sequences,
            cache_position=positions,
            position=position_ids,
            hidden=hidden,
            prepared=unit(recent),
            context=context,
            relevance=self.relevance_of(memory, sequences, positions),
            slots=states.new_zeros(len(sequences), SLOTS, context.shape[1]),
            total=states.new_zeros(context.shape),
            last_edit=states.new_zeros(context.shape),
        )

    def fixed_terms(self, memory: KeyValueMemory, workspace: Workspace) -> FixedTerms:
        text = AttentionInputs.of(memory, workspace.sequence, workspace.cache_position)
        settings = self.settings
        device = text.keys.device
        unit_values = unit(text.values).mT
        # Where else does the text mention each recent token? It is never compared with itself.
        back = torch.arange(settings.context_window, device=device)[:, None]
        likeness = text.times(workspace.prepared, unit_values) * (text.distance[:, None] != back)
        likeness = _shifted(text.masked(likeness), settings.key_window, later=True).flatten(1, 2)
        bias = F.embedding(text.distance.clamp(0, DISTANCES - 1), self.distance_bias).mT
        bias = text.masked(DISTANCE_GAIN * bias, -torch.inf)
        # Each head's query fills its own span of a full-length vector, so that one product serves
        # all heads. At these sizes that beats a product per head.
        head_spans = torch.eye(settings.heads, device=device, dtype=text.keys.dtype)[..., None]
        head_spans = head_spans * (QUERY_GAIN / settings.head_size**0.5)
        tokens = torch.arange(len(workspace), device=device)
        return FixedTerms(text, unit_values, likeness, bias, head_spans, tokens)

    def act(
        self, workspace: Workspace, fixed: FixedTerms, source: Tensor, target: Tensor
    ) -> ActionResult:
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
        return ActionResult(after, source, target, attention.abs().sum(1))

    def _look(self, u: Tensor, last_edit: Tensor, fixed: FixedTerms) -> tuple[Tensor, Tensor]:
        """The edit before its feed-forward layer, and the weight that each note has in it."""
        heads = self.settings.heads
        window = self.settings.key_window
        text = fixed.text
        # Where does the text mention the thing just written?
        to_edit = text.masked(text.times(unit(last_edit)[:, None], fixed.unit_values))
        like = torch.cat([fixed.likeness, _shifted(to_edit[:, 0], window, later=True)], 1)

        query = rms(self.query(u).view(len(u), 1, heads, -1)) * fixed.head_spans
        scores = text.times(query.flatten(2), text.keys.mT) + fixed.bias
        match = self.match(u).view(len(u), heads, -1)
        p = torch.baddbmm(scores, match, like, alpha=MATCH_GAIN).softmax(-1)

        # A head may fetch a note from earlier in the window that it attends to.
        attention = text.masked((_shifted(p, window, later=False) * self.offset).sum(2))
        fetched = text.times(attention, text.values)  # r: [tokens, heads, w]
        edit = (self.gate(u)[..., None] * fetched).sum(1)
        return edit + self.mix_notes(fetched.flatten(1)), attention

    def feed_forward(self, state: Tensor) -> Tensor:
        gate, signal = self.expand(rms(state)).chunk(2, -1)
        return self.contract(F.silu(gate) * signal)

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        state = rms(total)
        return self.write(state) + self.copy_gain * F.linear(state, self.note_token.weight.T)

    def _centred(self, vectors: Tensor, mean: Tensor) -> Tensor:
        return rms(vectors.to(mean.dtype) - mean)


def _shifted(scores: Tensor, window: int, later: bool) -> Tensor:
    """[..., positions] to [..., window, positions]: copies moved 0 to window - 1 positions.

    Moved `later`, the copies come in reverse order, which saves a flip.
    """
    padding = (window - 1, 0) if later else (0, window - 1)
    return F.pad(scores, padding).unfold(-1, window, 1).mT
