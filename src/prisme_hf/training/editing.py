"""Learning from stored states: the glance, or the whole of an earlier editor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..allocator import release_free_memory
from ..data.rows import TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of, logits_of
from ..model.features import Features
from ..model.memory import Memory, position_ids_of, round_length
from ..model.reader import NewTokens
from ..model.routers import RandomRouter, Router, mix_bits
from ..products import has_bfloat16
from .loop import Objective
from .sampled_softmax import HeadSampler, SampledHead, answer_tokens
from .states import StateStore
from .stream import MicroBatch, Step, Stream
from .teacher_forcing import encode_tokens, scored_places, weighted_loss
from .validation import (
    NEAR_THE_CEILING,
    Check,
    has_levelled_off,
    latest_good_check,
    validation_scores,
)

_CENTRING_TOKENS = 32_768
ALL_RIGHT = 0.99  # an exact match at which a part has nothing left to learn
RECALLED_ROWS = 128  # of training, on which a part is scored to see if it has them by heart
_BY_HEART = 0.5  # their loss, as a share of the validation loss
_STEPS_TO_CATCH_UP = 50
_FAR_BEHIND = 0.25  # in exact match
_WIDE = 128  # channels
_PAIRS_AT_ONCE = 2**19  # of a token and a position that it attends to
# These set scales or read the vocabulary, which an orthogonal update does badly.
_ADAMW_LAYERS = (
    "note_token",
    "write",
    "classify",
    "gate",
    "match",
    "mention",
    "take",
    "forget",
    "key",
    "ahead",
    "vote",
    "vote_on_later",
)

M = TypeVar("M", bound=Memory)


class EditorBatch(NamedTuple):
    micro: MicroBatch
    head: SampledHead | None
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
        self.is_16_bit = self.computes_in_16_bits()
        others = stream.recipe.sampled_tokens
        self.sampler = HeadSampler(model.backbone, stream.data.examples, others)
        for name, weight in self.editor.named_parameters():
            weight.requires_grad_(self.trains(name))
        self._fit_normalisation(states[0])

    def trains(self, name: str) -> bool:
        """Whether it trains the editor's parameter of this name."""
        return not name.startswith(("controller.", "relevance.", "probe."))

    def computes_in_16_bits(self) -> bool:
        return self.frozen[0].dtype == torch.bfloat16

    def draw(self, step: int) -> Step[EditorBatch]:
        drawn = self.stream[step]
        head = self.head_at(step)
        parts = [EditorBatch(micro, head, step) for micro in drawn.parts]
        return Step(parts, drawn.examples, drawn.tokens, drawn.digest)

    def head_at(self, step: int) -> SampledHead | None:
        return self.sampler(*self.stream.rows_of(step), step=step)

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        *_, layer, kind = name.split(".")
        return kind == "weight" and layer not in _ADAMW_LAYERS

    def forward(self, part: EditorBatch) -> Tensor:
        (lm,) = self.frozen
        micro = part.micro
        batch = micro.batch.to(lm.device)
        features = self.states[micro.source][batch]
        edited = self.edited(batch, features, micro.budget, micro.route_seeds.to(lm.device))
        weights = micro.weights.to(lm.device)[batch.scored]
        return weighted_loss(lm, edited, batch.targets[batch.scored], weights, part.head)

    def validate(self) -> tuple[float, float]:
        if self.validation is None:
            return super().validate()
        return self._scores(self.validation.rows, self.validation)

    def training_loss(self) -> float:
        """Measured as the validation loss is, on some of the training rows."""
        store = self.states[0]
        return self._scores(store.rows[:RECALLED_ROWS], store)[1]

    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        return not self.stream.recipe.least_gain and super().has_converged(checks, patience)

    def is_finished(self, checks: Sequence[Check]) -> bool:
        return super().is_finished(checks) or self.has_memorised(checks)

    def has_memorised(self, checks: Sequence[Check]) -> bool:
        """Whether validation has levelled off, and the training rows have no more to teach.

        On the plateau before hops are learned, the training loss is as high as validation's.
        Near the ceiling other rows are done, but stories still gain from the rest of the schedule.
        """
        recipe = self.stream.recipe
        if not (recipe.least_gain and has_levelled_off(checks, recipe.least_gain)):
            return False
        if checks[-1]["exact_match"] >= NEAR_THE_CEILING:
            return not recipe.buries
        return self.training_loss() < _BY_HEART * checks[-1]["loss"]

    def _scores(self, rows: TokenRows, store: StateStore) -> tuple[float, float]:
        """(exact match, loss), at the largest budget that it trains at."""
        budget = max(self.editor.settings.training_budgets)

        def edited(batch: TokenBatch) -> Tensor:
            return self.edited(batch, store[batch], budget)

        return validation_scores(*self.frozen, rows, edited, sampler=self.sampler)

    def edited(
        self, batch: TokenBatch, features: Features, budget: int, seeds: Tensor | None = None
    ) -> Tensor:
        """h' at the batch's scored positions. In training each row has one of `seeds`."""
        (lm,) = self.frozen
        kept = dropout(seeds, features[0, 0].numel(), self.stream.recipe.feature_dropout)
        kept = None if kept is None else kept.view(len(kept), 1, *features.shape[2:])
        memory = encode_tokens(lm, self.editor, batch, features, kept)
        sequences, positions, hidden = scored_places(batch, features)
        router = self.router(None if seeds is None else seeds[sequences])
        return self.editor.think(memory, sequences, positions, hidden, router, budget)[0]

    def router(self, seeds: Tensor | None) -> Router:
        head = partial(logits_of, *self.frozen)
        return (
            Router(self.editor, head) if seeds is None else RandomRouter(self.editor, head, seeds)
        )

    def read(self, batch: TokenBatch, inputs: Tensor, part: Callable[[NewTokens, Tensor], M]) -> M:
        """One part's memory of a batch. In 16 bits if the backbone is, like a LoRA."""
        head_weight = head_weight_of(self.frozen[0])
        more = round_length(inputs.shape[1]) - inputs.shape[1]
        ids, attention_mask = (F.pad(tensor, (0, more)) for tensor in (batch.input_ids, batch.mask))
        with self.precision():
            new = self.editor.reader(head_weight, ids, position_ids_of(attention_mask))
            return part(new, F.pad(inputs, (0, 0, 0, more)))

    def precision(self) -> AbstractContextManager[Any]:
        device = self.frozen[0].device.type
        is_mixed = self.is_16_bit or torch.is_autocast_enabled(device)
        return torch.autocast(device, torch.bfloat16, is_mixed)

    @torch.no_grad()
    def _fit_normalisation(self, store: StateStore) -> None:
        (lm,) = self.frozen
        release_free_memory()
        size = _CENTRING_TOKENS // self.editor.taps
        ids = []
        features = []
        for group in store.rows.sample(size, self.stream.recipe.micro_tokens):
            batch = store.rows.batch(group).to(lm.device)
            ids.append(batch.input_ids[batch.mask])
            features.append(store[batch][batch.mask])
        head_weight = head_weight_of(lm)
        self.editor.fit_normalisation(
            head_weight, torch.cat(ids), torch.cat(features), self._answer_tokens()
        )

    def _answer_tokens(self) -> Tensor:
        return torch.from_numpy(answer_tokens(self.stream.data.examples))


class PartObjective(EditorObjective):
    """One part of the editor, alone."""

    def best_of(self, checks: Sequence[Check]) -> Check:
        """Few rows favour an early check by chance, and weighing cures later overconfidence."""
        assert self.validation
        return latest_good_check(checks, len(self.validation.rows))


class GlanceObjective(PartObjective):
    """The glance alone, on every answer token."""

    to_beat = 0.0  # the exact match of the pointer, or of the marks on stories

    def trains(self, name: str) -> bool:
        return name.startswith("glance.")

    def computes_in_16_bits(self) -> bool:
        """Unlike the marks, a wide glance spends its time in large matrix products."""
        is_wide = self.editor.settings.width >= _WIDE
        is_quicker = is_wide and self.frozen[0].device.type == "cpu" and has_bfloat16()
        is_allowed = self.stream.recipe.glance_in_16_bits
        return (is_allowed and is_quicker) or super().computes_in_16_bits()

    def is_finished(self, checks: Sequence[Check]) -> bool:
        exact_match = checks[-1]["exact_match"]
        # Were it to gain as much again as since its last check, it would still be far behind.
        gain = exact_match - checks[-2]["exact_match"] if checks[1:] else exact_match
        is_behind = exact_match + max(0, gain) < self.to_beat - _FAR_BEHIND
        is_outdone = is_behind and checks[-1]["step"] >= _STEPS_TO_CATCH_UP
        has_learned = bool(self.stream.recipe.least_gain) and exact_match >= ALL_RIGHT
        return is_outdone or has_learned or super().is_finished(checks)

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
        sequences, positions, hidden = scored_places(batch, features)

        def shift(sequences: Tensor, positions: Tensor) -> Tensor:
            return editor.glance(editor.reader, memory, sequences, positions)[1]

        # Attention is recomputed for the gradient, so that memory is linear in an answer's length.
        size = max(1, _PAIRS_AT_ONCE * (1 if hidden.is_cpu else 16) // memory.length)
        chunks = zip(sequences.split(size), positions.split(size), strict=True)
        if len(hidden) > size and torch.is_grad_enabled():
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
