"""Learning from stored states: the glance, or the whole of an earlier editor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..data.rows import TokenBatch
from ..model import PrismeForCausalLM
from ..model.attention import AttentionInputs
from ..model.backbone import logits_of
from ..model.features import Features
from ..model.memory import Memory, round_length, text_positions
from ..model.reader import NewTokens
from ..model.routers import RandomRouter, Router, mix_bits
from .loop import Objective
from .sampled_softmax import Shortlist, Shortlister, answer_tokens
from .states import StateStore
from .stream import MicroBatch, Step, Stream
from .teacher_forcing import encode_tokens, scored_places, weighted_loss
from .validation import Check, latest_good_check, validation_scores

_CENTRING_TOKENS = 32_768
_PAIRS_AT_ONCE = 2**19  # of a token and a position that it attends to
# These set scales or read the vocabulary, which an orthogonal update does badly.
_ADAMW_LAYERS = (
    "note_token",
    "write",
    "gate",
    "match",
    "mention",
    "take",
    "forget",
    "key",
    "ahead",
    "vote",
)

M = TypeVar("M", bound=Memory)


class ShortlistedBatch(NamedTuple):
    micro: MicroBatch
    shortlist: Shortlist | None
    step: int


class EditorObjective(Objective):
    """The whole editor, at forced budgets and along random routes.

    `states` has a store for each of the stream's sources.
    """

    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        states: list[StateStore],
        validation: StateStore | None = None,
    ) -> None:
        super().__init__()
        self.editor = model.editor.requires_grad_(False)
        self.stream = stream
        self.states = states
        self.validation = validation
        self.frozen = (model.backbone,)  # in a tuple, so that it is no submodule to synchronise
        self.is_16_bit = model.backbone.dtype == torch.bfloat16
        others = stream.recipe.sampled_tokens
        self.shortlister = Shortlister(model.backbone, stream.data.examples, others)
        for name, weight in self.editor.named_parameters():
            weight.requires_grad_(self.trains(name))
        self._fit_normalisation(states[0])

    def trains(self, name: str) -> bool:
        """Whether it trains the editor's parameter of this name."""
        return not name.startswith(("controller.", "relevance.", "probe."))

    def draw(self, step: int) -> Step[ShortlistedBatch]:
        drawn = self.stream[step]
        shortlist = self.shortlister(step, self.stream.rows_of(step))
        parts = [ShortlistedBatch(micro, shortlist, step) for micro in drawn.parts]
        return Step(parts, drawn.examples, drawn.tokens, drawn.digest)

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        *_, layer, kind = name.split(".")
        return kind == "weight" and layer not in _ADAMW_LAYERS

    def forward(self, part: ShortlistedBatch) -> Tensor:
        (lm,) = self.frozen
        micro = part.micro
        batch = micro.batch.to(lm.device)
        features = self.states[micro.source][batch]
        edited = self.edited(batch, features, micro.budget, micro.route_seeds.to(lm.device))
        weights = micro.weights.to(lm.device)[batch.scored]
        return weighted_loss(lm, edited, batch.targets[batch.scored], weights, part.shortlist)

    def validate(self) -> tuple[float, float]:
        """At the largest budget that it trains at."""
        if (store := self.validation) is None:
            return super().validate()
        budget = max(self.editor.settings.training_budgets)
        return validation_scores(
            *self.frozen, store.rows, lambda batch: self.edited(batch, store[batch], budget)
        )

    def edited(
        self, batch: TokenBatch, features: Features, budget: int, seeds: Tensor | None = None
    ) -> Tensor:
        """h' at the batch's scored positions. In training each row has one of `seeds`."""
        (lm,) = self.frozen
        kept = dropout(seeds, features[0, 0].numel(), self.stream.recipe.feature_dropout)
        kept = None if kept is None else kept.view(len(kept), 1, *features.shape[2:])
        memory = encode_tokens(lm, self.editor, batch, features, kept)
        rows, columns, hidden = scored_places(batch, features)
        router = self.router(None if seeds is None else seeds[rows])
        return self.editor.think(memory, rows, columns, hidden, router, budget)[0]

    def router(self, seeds: Tensor | None) -> Router:
        head = partial(logits_of, *self.frozen)
        return (
            Router(self.editor, head) if seeds is None else RandomRouter(self.editor, head, seeds)
        )

    def read(self, batch: TokenBatch, inputs: Tensor, part: Callable[[NewTokens, Tensor], M]) -> M:
        """One part's memory of a batch. It computes as the backbone does, like a LoRA."""
        head_rows = self.frozen[0].get_output_embeddings().weight
        more = round_length(inputs.shape[1]) - inputs.shape[1]
        ids, real = (F.pad(tensor, (0, more)) for tensor in (batch.input_ids, batch.mask))
        with self.precision():
            new = self.editor.reader(head_rows, ids, text_positions(real))
            return part(new, F.pad(inputs, (0, 0, 0, more)))

    def precision(self) -> AbstractContextManager[Any]:
        device = self.frozen[0].device.type
        is_mixed = self.is_16_bit or torch.is_autocast_enabled(device)
        return torch.autocast(device, torch.bfloat16, is_mixed)

    @torch.no_grad()
    def _fit_normalisation(self, store: StateStore) -> None:
        (lm,) = self.frozen
        size = _CENTRING_TOKENS // self.editor.taps
        ids = []
        features = []
        for group in store.rows.sample(size, self.stream.recipe.micro_tokens):
            batch = store.rows.batch(group).to(lm.device)
            ids.append(batch.input_ids[batch.mask])
            features.append(store[batch][batch.mask])
        head_rows = lm.get_output_embeddings().weight
        self.editor.fit_normalisation(
            head_rows, torch.cat(ids), torch.cat(features), self._answer_tokens()
        )

    def _answer_tokens(self) -> Tensor:
        return torch.from_numpy(answer_tokens(self.stream.data.examples))


class GlanceObjective(EditorObjective):
    """The glance alone, on every answer token."""

    def trains(self, name: str) -> bool:
        return name.startswith("glance.")

    def best_of(self, checks: Sequence[Check]) -> Check:
        """Few rows favour an early check by chance, and weighing cures later overconfidence."""
        assert self.validation
        return latest_good_check(checks, len(self.validation.rows))

    def edited(
        self, batch: TokenBatch, features: Features, budget: int, seeds: Tensor | None = None
    ) -> Tensor:
        editor = self.editor
        kept = dropout(seeds, features[0, 0].numel(), self.stream.recipe.feature_dropout)
        with self.precision():
            inputs = editor.reader.standardised(features)
        inputs = inputs if kept is None else inputs.mul_(kept.to(inputs.dtype))
        memory = self.read(batch, inputs, editor.glance.read)
        memory = memory.map(lambda part: part.float() if part.is_floating_point() else part)
        rows, columns, hidden = scored_places(batch, features)

        def shift(rows: Tensor, columns: Tensor) -> Tensor:
            text = AttentionInputs.of(memory, rows, columns)
            return editor.glance(editor.reader, memory, text, rows, columns)[1]

        # Attention is recomputed for the gradient, so that memory is linear in an answer's length.
        size = max(1, _PAIRS_AT_ONCE * (1 if rows.is_cpu else 16) // memory.length)
        chunks = zip(rows.split(size), columns.split(size), strict=True)
        if len(rows) > size and torch.is_grad_enabled():
            return hidden + torch.cat([checkpoint(shift, *c, use_reentrant=False) for c in chunks])
        return hidden + torch.cat([shift(*chunk) for chunk in chunks])


def dropout(seeds: Tensor | None, channels: int, rate: float | Tensor) -> Any:
    """[rows, 1, channels]. A row loses the same ones at every token, so no neighbour has them.

    They are hashed from the row's seed, which makes them the same on any number of ranks. Without
    seeds, as in validation, it is None.
    """
    if seeds is None:
        return None
    bits = mix_bits(mix_bits(seeds)[:, None, None] + torch.arange(channels, device=seeds.device))
    return (bits >= rate * 2**32) / (1 - rate)
