"""The equations of format 2, for the editors that were stored with it. Do not change them.

A *ladder* reads every token, and an action looks once into what it left. With e a token's row of
the LM head and f its features:

    code     a = unit(A norm(e - mean e))
    ladder   x = T norm(e - mean e) + 0.5 P standardised(f), then each with a SwiGLU after it:
             N [the last 4 inputs];  E [the last 12 echoes];  causal attention
    action   u = c + S t + step + R [Z_i, Z_j] + source_i + target_j,  where [t, held] = sum(Z)
             p = softmax(Q u . k + M(u) . likeness of codes + bias),  found = O p v
             Z_j += [found + SwiGLU(u + found),  take p a - drop held]
    shift    U norm(t) + gamma A^T held
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .attention import AttentionInputs, KeyValueMemory
from .features import Features
from .format_1 import CountingController
from .layers import FeedForward, norm, unit
from .memory import PADDING, at_positions, has_gaps, position_ids_of, window
from .settings import MAX_BUDGET, SLOTS, EditorSettings
from .thinking import ActionResult, Editor
from .workspace import Workspace

REACH = 256
NEIGHBOURS = 4  # tokens that are mixed first, so that a word's pieces become one thing
ECHO_HEADS = 4  # half gather what came before a mention, and half what came after
ECHO_SIZE = 16  # of each head
ECHO_WINDOW = 12  # tokens; should span a question that names two things
ECHO_WEIGHT = 0.5  # more learns relations sooner, and memorises other tasks sooner too
# Two tokens count as the same thing from the first cosine, and fully so from the second.
SAME_FROM, SAME_FULLY = 0.3, 0.6
DISTANCE_GAIN = 8  # a parameter that is multiplied by a gain learns that much faster
FEATURE_WEIGHT = 0.5  # beside the token's own vector
_LARGEST_DEVIATION = 8  # a text's first token has channels that are hundreds of deviations out
DISTANCES = 128
QUERY_GAIN = 2
MATCH_GAIN = 4


@dataclass(frozen=True)
class Rungs:
    """What later tokens need of earlier ones, at each height. All are [batch, positions, ...]."""

    inputs: Tensor
    mentions: Tensor  # for each of the echo's heads: a forget gate, a role and a value
    echoes: Tensor
    attended: Tensor  # each attention layer's keys and values


class Span(NamedTuple):
    """Some new tokens, at the end of the positions that they can look at."""

    position_ids: Tensor  # [batch, new]
    distance: Tensor  # [new, positions]: how far back each position lies
    visible: Tensor  # [batch, 1, new, positions]

    @classmethod
    def of(cls, position_ids: Tensor, positions: int) -> "Span":
        every = torch.arange(positions, device=position_ids.device)
        distance = every[positions - position_ids.shape[1] :, None] - every
        furthest = position_ids.clamp(0, REACH)[:, None, :, None]  # padding sees itself
        return cls(position_ids, distance, (distance >= 0) & (distance <= furthest))

    def last(self, part: Tensor, size: int) -> Tensor:
        """[batch, positions, x] to [batch, new, size * x]: each new token and those before it."""
        sequences = torch.arange(len(part), device=part.device)[:, None]
        return window(part, sequences, self.distance[:, 0], self.position_ids, size).flatten(2)


class Echo(nn.Module):
    """Tells a token what was said round the earlier mentions of the same thing.

    Which tokens are the same is fixed and not learned, so that it holds for any name. Only how far
    a statement extends is learned, as a forget gate that each token applies to what passes over it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mention = nn.Linear(width, ECHO_HEADS * (2 + ECHO_SIZE))
        self.read = nn.Linear(ECHO_WINDOW * ECHO_HEADS * ECHO_SIZE, width, bias=False)

    def forward(self, mentions: Tensor, codes: Tensor, span: Span) -> Tensor:
        """The new tokens' echoes, from every position's `mentions` and `codes`."""
        by_head = torch.unflatten(mentions, -1, (ECHO_HEADS, -1)).transpose(1, 2)
        forget, role, values = by_head.split([1, 1, ECHO_SIZE], -1)
        cosine = codes[:, codes.shape[1] - len(span.distance) :] @ codes.mT
        same = ((cosine - SAME_FROM) / (SAME_FULLY - SAME_FROM)).clamp(0, 1)
        same = same[:, None] * (span.visible & (span.distance > 0))  # [batch, 1, new, mention]
        same = same * (1 + same.sum(-1, keepdim=True)).rsqrt()

        decay = F.logsigmoid(forget.float()).cumsum(2)
        position = torch.arange(codes.shape[1], device=codes.device)
        side = torch.arange(ECHO_HEADS, device=codes.device)[:, None, None] % 2 * 2 - 1
        is_on_side = side * (position - position[:, None]) > 0
        nearness = (decay - decay.mT).abs().neg().exp() * is_on_side  # [.., mention, position]
        weights = ((same * role.mT) @ nearness.to(same.dtype)) * span.visible
        return ECHO_WEIGHT * (weights @ values).transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Causal attention with a learned bias for each distance, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        inner = heads * head_size
        self.query = nn.Linear(width, inner, bias=False)
        self.key_and_value = nn.Linear(width, 2 * inner, bias=False)
        self.distance_bias = nn.Parameter(torch.zeros(REACH + 1, heads))
        self.mix = nn.Linear(inner, width, bias=False)
        self.feed_forward = FeedForward(width, 2 * width)

    def forward(self, state: Tensor, earlier: Tensor, span: Span) -> tuple[Tensor, Tensor]:
        """The new tokens' states, and their keys and values."""
        normed = norm(state)
        own = self.key_and_value(normed)
        keys, values = self._by_head(torch.cat([earlier, own], 1)).chunk(2, 1)
        bias = F.embedding(span.distance.clamp(0, REACH), self.distance_bias).permute(2, 0, 1)
        queries = self._by_head(self.query(normed)) / self.head_size**0.5
        scores = queries @ keys.mT + DISTANCE_GAIN * bias
        fetched = scores.where(span.visible, -torch.inf).softmax(-1) @ values
        state = state + self.mix(fetched.transpose(1, 2).flatten(2))
        return state + self.feed_forward(state), own

    def _by_head(self, vectors: Tensor) -> Tensor:
        return torch.unflatten(vectors, -1, (-1, self.head_size)).transpose(1, 2)


class Ladder(nn.Module):
    def __init__(self, settings: EditorSettings) -> None:
        super().__init__()
        width = settings.width
        self.neighbours = nn.Linear(NEIGHBOURS * width, width, bias=False)
        self.before_echo = FeedForward(width, 2 * width)
        self.echo = Echo(width)
        self.after_echo = FeedForward(width, 2 * width)
        heads = (max(1, settings.heads // 2), 2 * settings.head_size)  # fewer pairs to weigh
        self.layers = nn.ModuleList(Attention(width, *heads) for _ in range(settings.ladder_layers))
        self.attended_size = settings.ladder_layers * 2 * math.prod(heads)

    def no_rungs(self, inputs: Tensor) -> Rungs:
        """Those of the text before the first of these `inputs`."""
        sizes = (
            inputs.shape[-1],
            self.echo.mention.out_features,
            ECHO_HEADS * ECHO_SIZE,
            self.attended_size,
        )
        return Rungs(*(inputs.new_zeros(len(inputs), 0, size) for size in sizes))

    def forward(
        self, inputs: Tensor, codes: Tensor, position_ids: Tensor, earlier: Rungs
    ) -> tuple[Tensor, Rungs]:
        """The new tokens' contexts and rungs. `codes` covers the earlier positions too."""
        span = Span.of(position_ids, codes.shape[1])
        nearby = span.last(torch.cat([earlier.inputs, inputs], 1), NEIGHBOURS)
        state = inputs + self.neighbours(nearby)
        state = state + self.before_echo(state)

        mentions = self.echo.mention(norm(state))
        echoes = self.echo(torch.cat([earlier.mentions, mentions], 1), codes, span)
        heard = span.last(torch.cat([earlier.echoes, echoes], 1), ECHO_WINDOW)
        state = state + self.echo.read(heard)
        state = state + self.after_echo(state)

        attended = []
        by_layer = earlier.attended.chunk(len(self.layers), -1)
        for layer, before in zip(self.layers, by_layer, strict=True):
            state, own = layer(state, before, span)
            attended.append(own)
        return state, Rungs(inputs, mentions, echoes, torch.cat(attended, -1))


@dataclass(frozen=True)
class LadderMemory(Rungs, KeyValueMemory):
    """A note is a value for each head, and then the token's code."""

    contexts: Tensor  # c: [..., w]


class LadderReader(nn.Module):
    token_mean: Tensor
    feature_mean: Tensor
    feature_scale: Tensor
    coder: Tensor  # A

    def __init__(self, settings: EditorSettings, hidden_size: int) -> None:
        super().__init__()
        self.settings = settings
        width = settings.width
        self.register_buffer("token_mean", torch.zeros(hidden_size))
        self.register_buffer("feature_mean", torch.zeros(settings.taps, hidden_size))
        self.register_buffer("feature_scale", torch.ones(settings.taps, hidden_size))
        self.register_buffer("coder", torch.zeros(settings.code_size, hidden_size))
        self.read_token = nn.Linear(hidden_size, width, bias=False)  # T
        self.read_features = nn.Linear(settings.taps * hidden_size, width, bias=False)  # P
        self.ladder = Ladder(settings)
        self.key_and_value = nn.Linear(width, 2 * settings.heads * settings.head_size, bias=False)

    def codes_of(self, memory: KeyValueMemory) -> Tensor:
        return memory.values[..., -self.settings.code_size :].detach()

    def forward(
        self,
        tokens: Tensor,
        features: Features,
        position_ids: Tensor,
        earlier: LadderMemory | None,
        kept: Tensor | None,
    ) -> LadderMemory:
        """The memory of these tokens alone, whatever padding lies among and before them."""
        inputs, codes = self.embed(tokens, features, kept)
        # What a backbone leaves at padding need not even be finite.
        inputs = inputs.where(position_ids[..., None] != PADDING, 0)
        if not has_gaps(
            torch.cat([earlier.position_ids, position_ids], 1) if earlier else position_ids
        ):
            return self._in_chunks(inputs, codes, position_ids, earlier)
        # Close the gaps: the earlier padding goes to the front, and the new padding to the end.
        if earlier:
            to_front = (earlier.position_ids != PADDING).argsort(dim=1, stable=True)
            earlier = earlier.map(lambda part: at_positions(part, to_front[:, -REACH:]))
        order = (position_ids == PADDING).argsort(dim=1, stable=True)
        inputs, codes, position_ids = (
            at_positions(part, order) for part in (inputs, codes, position_ids)
        )
        new = self._in_chunks(inputs, codes, position_ids, earlier)
        return new.map(lambda part: at_positions(part, order.argsort(1)))

    def embed(
        self, tokens: Tensor, features: Features, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each token's input to the ladder, and its code."""
        # Under autocast, the widest tensors of all stay in 16 bits throughout.
        device = features.device.type
        is_mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if is_mixed else self.coder.dtype
        tokens = norm(tokens.to(dtype) - self.token_mean.to(dtype))
        scale = self.feature_scale if kept is None else self.feature_scale * kept
        shift = -self.feature_mean * scale
        features = torch.addcmul(shift.to(dtype), norm(features.to(dtype)), scale.to(dtype))
        features = features.clamp_(-_LARGEST_DEVIATION, _LARGEST_DEVIATION).flatten(2)
        inputs = self.read_token(tokens) + FEATURE_WEIGHT * self.read_features(features)
        return inputs, unit(nn.functional.linear(tokens, self.coder))

    def climb(
        self, inputs: Tensor, codes: Tensor, position_ids: Tensor, earlier: LadderMemory | None
    ) -> LadderMemory:
        """The memory of tokens that follow the `earlier` ones without a gap."""
        every_code = torch.cat([self.codes_of(earlier), codes], 1) if earlier else codes
        before = earlier or self.ladder.no_rungs(inputs)
        contexts, rungs = self.ladder(inputs, every_code, position_ids, before)
        keys, values = self.key_and_value(norm(contexts)).chunk(2, -1)
        keys = norm(torch.unflatten(keys, -1, (self.settings.heads, -1))).flatten(2)
        values = torch.cat([values, codes], -1)
        return LadderMemory(position_ids, keys, values, **vars(rungs), contexts=contexts)

    def _in_chunks(
        self, inputs: Tensor, codes: Tensor, position_ids: Tensor, earlier: LadderMemory | None
    ) -> LadderMemory:
        """The ladder compares every pair of the positions that it is given."""
        earlier = earlier and earlier.map(lambda part: part[:, -REACH:])
        chunks = []
        for start in range(0, position_ids.shape[1], REACH):
            at = slice(start, start + REACH)
            earlier = self.climb(inputs[:, at], codes[:, at], position_ids[:, at], earlier)
            chunks.append(earlier)
        return chunks[0].followed_by(*chunks[1:]) if len(chunks) > 1 else chunks[0]


class FixedTerms(NamedTuple):
    text: AttentionInputs
    values: Tensor  # [sequences, positions, heads * head size]
    codes: Tensor  # [sequences, positions, code size]
    likeness: Tensor  # to the recent tokens: [tokens, context window * offsets, positions]
    bias: Tensor  # [tokens, heads, positions]; minus infinity where a token cannot see
    tokens: Tensor  # 0, 1, 2, ...


class Format2Editor(Editor):
    def __init__(self, settings: EditorSettings, head_weight: Tensor) -> None:
        super().__init__(settings)
        self.taps = settings.taps
        d = head_weight.shape[1]
        w = settings.width
        heads = settings.heads
        inner = heads * settings.head_size
        has_slots = settings.editor != "recurrent"
        offsets = 2 * settings.key_window - 1
        with head_weight.device:
            self.register_buffer("is_centred", torch.zeros(()))
            self.reader = LadderReader(settings, d)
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
            self.controller = CountingController(w, settings.controller_size)
        self.float()

    def encode_tokens(
        self,
        head_weight: Tensor,
        ids: Tensor,
        features: Features,
        attention_mask: Tensor,
        starts: Tensor | None = None,
        earlier: LadderMemory | None = None,
        kept: Tensor | None = None,
    ) -> LadderMemory:
        position_ids = position_ids_of(
            attention_mask, starts, earlier.position_ids if earlier else None
        )
        tokens = head_weight[ids.to(head_weight.device)].to(features.device)
        new = self.reader(tokens, features, position_ids, earlier, kept)
        return earlier.followed_by(new) if earlier else new

    def begin(
        self, memory: LadderMemory, sequences: Tensor, positions: Tensor, hidden: Tensor
    ) -> Workspace:
        settings = self.settings
        position_ids = memory.position_ids[sequences, positions]
        codes = self.reader.codes_of(memory)
        context = memory.contexts[sequences, positions]
        size = settings.width + settings.code_size
        return Workspace(
            step=0,
            index=torch.arange(len(sequences), device=sequences.device),
            sequence=sequences,
            cache_position=positions,
            position=position_ids,
            hidden=hidden,
            prepared=window(codes, sequences, positions, position_ids, settings.context_window),
            context=context,
            relevance=self.relevance_of(memory, sequences, positions),
            slots=self.step.new_zeros(len(sequences), SLOTS, size),
            total=self.step.new_zeros(len(sequences), size),
            last_edit=self.step.new_zeros(len(sequences), size),
        )

    def relevance_of(self, memory: LadderMemory, sequences: Tensor, positions: Tensor) -> Tensor:
        return self.relevance(norm(memory.contexts[sequences, positions]))[:, 0]

    def gate_inputs(
        self, head_weight: Tensor, ids: Tensor, features: Features, attention_mask: Tensor
    ) -> Tensor:
        return norm(self.encode_tokens(head_weight, ids, features, attention_mask).contexts)

    def fixed_terms(self, memory: KeyValueMemory, workspace: Workspace) -> FixedTerms:
        text = AttentionInputs.of(memory, workspace.sequence, workspace.cache_position)
        settings = self.settings
        device = text.keys.device
        values, codes = text.values.split([text.keys.shape[-1], settings.code_size], -1)
        # Codes are never trained. And a compiled loop takes no two views of one tensor.
        codes = codes.detach().contiguous()
        # Where else does the text mention each recent token? It is never compared with itself.
        back = torch.arange(settings.context_window, device=device)[:, None]
        likeness = text.times(workspace.prepared, codes.mT) * (text.distance[:, None] != back)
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
        return ActionResult(after, source, target, attention.sum(1))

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
        p = scores.softmax(-1)  # [tokens, heads, positions]

        found = self.mix_values(text.fetch(p, fixed.values))
        take, drop = self.gate(norm(u + found)).split([heads, 1], -1)
        taken = text.times(torch.bmm(take[:, None], p), fixed.codes)[:, 0]
        return found, taken - drop.sigmoid() * held, p

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        thought, code = self._halves(total)
        copied = F.linear(code, self.reader.coder.T) * self.settings.code_size**0.5
        return self.write(norm(thought)) + self.copy_gain * copied

    def _halves(self, edit: Tensor) -> tuple[Tensor, ...]:
        return edit.split([self.settings.width, self.settings.code_size], -1)

    def _around(self, likeness: Tensor) -> Tensor:
        """[..., positions] to [..., offsets, positions]: at each one, and at its neighbours."""
        side = self.settings.key_window - 1
        return F.pad(likeness, (side, side)).unfold(-1, 2 * side + 1, 1).mT
