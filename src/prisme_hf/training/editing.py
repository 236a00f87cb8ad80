"""Stage B: the editor learns at forced budgets, along random routes, and its gate where to shut."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import Batch, Indices
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.features import Features
from ..model.format_2 import Format2Editor
from ..model.memory import Memory
from ..model.routers import RandomRouter, Router, mix_bits
from ..ranks import world
from .forcing import memorise, weighted_loss
from .loop import Objective
from .shortlist import Shortlist, Shortlister
from .states import StateStore
from .stream import MicroBatch, Step, Stream
from .validation import validation_scores

_CENTRING_TOKENS = 32_768
# These set scales or read the vocabulary, which an orthogonal update does badly.
_ADAMW_LAYERS = ("note_token", "write", "gate", "match", "mention", "relevance")
_GATE_WEIGHT = 0.2  # of its loss, beside the answers'
_ORDINARY_ROWS = 4
_ORDINARY_EVERY = 2  # steps


class Part(NamedTuple):
    micro: MicroBatch
    shortlist: Shortlist | None
    prompt_weight: float  # of one prompt token, in the gate's loss
    ordinary: Indices | None  # rows of ordinary text, which the step's first part brings along


class EditorObjective(Objective):
    """`states` has a store for each of the stream's sources.

    Given `ordinary` text, the gate learns to be open on answers, and shut on that and on prompts.
    """

    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        states: list[StateStore],
        validation: StateStore | None = None,
        ordinary: StateStore | None = None,
    ) -> None:
        super().__init__()
        self.editor = model.editor.requires_grad_()
        self.editor.controller.requires_grad_(False)
        self.stream = stream
        self.states = states
        self.validation = validation
        self.ordinary = ordinary
        self.frozen = (model.backbone,)  # in a tuple, so that it is no submodule to synchronise
        # The ladder computes as the backbone does, which is also what a LoRA gets.
        has_ladder = isinstance(self.editor, Format2Editor)
        self.is_16_bit = has_ladder and model.backbone.dtype == torch.bfloat16
        others = stream.recipe.sampled_tokens
        self.shortlister = Shortlister(model.backbone, stream.data.examples, others)
        if not self.editor.is_centred:
            self._centre(states[0])

    def draw(self, step: int) -> Step[Part]:
        drawn = self.stream[step]
        rows = self.stream.rows_of(step)
        shortlist = self.shortlister(step, rows)
        prompt_weight = 1 / max(1, int((rows[0].prompt_lengths - 1).sum()))
        parts = [Part(micro, shortlist, prompt_weight, None) for micro in drawn.parts]
        if self.ordinary and step % _ORDINARY_EVERY == 0:
            ordinary = step // _ORDINARY_EVERY * _ORDINARY_ROWS + np.arange(_ORDINARY_ROWS)
            parts[0] = parts[0]._replace(ordinary=ordinary % len(self.ordinary.rows))
        return Step(parts, drawn.examples, drawn.tokens, drawn.digest)

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        *_, layer, kind = name.split(".")
        return kind == "weight" and layer not in _ADAMW_LAYERS

    def forward(self, part: Part) -> Tensor:
        (lm,) = self.frozen
        micro = part.micro
        batch = micro.batch.to(lm.device)
        weights = micro.weights.to(lm.device)
        seeds = micro.route_seeds.to(lm.device)
        features = self.states[micro.source][batch]
        memory = self._memorise(batch, features, self._dropout(seeds, features))
        router = RandomRouter(
            self.editor, partial(logits_of, lm), seeds[batch.scored.nonzero()[:, 0]]
        )
        edited = self._edited(batch, features, memory, router, micro.budget)
        targets = batch.targets[batch.scored]
        loss = weighted_loss(lm, edited, targets, weights[batch.scored], part.shortlist)
        if self.ordinary:
            loss = loss + _GATE_WEIGHT * self._gate_loss(part, batch, weights, memory)
        return loss

    def validate(self) -> tuple[float, float]:
        """At the largest budget that it trains at."""
        if self.validation is None:
            return super().validate()
        store = self.validation
        (lm,) = self.frozen
        router = Router(self.editor, partial(logits_of, lm))
        budget = max(self.editor.settings.training_budgets)

        def edited(batch: Batch) -> Tensor:
            features = store[batch]
            memory = memorise(lm, self.editor, batch, features)
            return self._edited(batch, features, memory, router, budget)

        return validation_scores(lm, store.rows, edited)

    def _memorise(self, batch: Batch, features: Features, kept: Tensor | None = None) -> Any:
        """For training, where the ladder may work in 16 bits."""
        (lm,) = self.frozen
        if not self.is_16_bit:
            return memorise(lm, self.editor, batch, features, kept)
        # A CPU compiles each product anew for each shape, so the batch is padded to a round one.
        rows, columns = batch.mask.shape

        def padded(tensor: Tensor) -> Tensor:
            more_columns = -columns % 8 if tensor is not kept else 0
            return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, more_columns, 0, -rows % 4))

        batch = replace(batch, input_ids=padded(batch.input_ids), mask=padded(batch.mask))
        with torch.autocast(lm.device.type, torch.bfloat16):
            memory = memorise(
                lm, self.editor, batch, padded(features), None if kept is None else padded(kept)
            )
        memory = memory.map(lambda part: part[:rows, :columns])
        return memory.map(lambda part: part.float() if part.is_floating_point() else part)

    def _edited(
        self, batch: Batch, features: Features, memory: Memory, router: Router, budget: int
    ) -> Tensor:
        """h' at the batch's scored positions."""
        rows, columns = batch.scored.nonzero().unbind(1)
        hidden = features[rows, columns, -1].float()
        return self.editor.think(memory, rows, columns, hidden, router, budget)[0]

    def _dropout(self, seeds: Tensor, features: Features) -> Tensor | None:
        """A row loses the same channels at every token, so that none can be read off a neighbour.

        They are hashed from the row's seed, which makes them the same on any number of ranks.
        """
        if not (rate := self.stream.recipe.feature_dropout):
            return None
        channels = torch.arange(features[0, 0].numel(), device=seeds.device)
        is_kept = mix_bits(mix_bits(seeds)[:, None] + channels) >= rate * 2**32
        return is_kept.view(len(seeds), 1, *features.shape[2:]) / (1 - rate)

    def _gate_loss(self, part: Part, batch: Batch, weights: Tensor, memory: Any) -> Tensor:
        """Answers, prompts and ordinary text each count as much, however many tokens they have."""
        assert isinstance(self.editor, Format2Editor) and self.ordinary
        relevance = self.editor.relevance_of(memory)
        in_prompt = batch.mask & ~batch.scored & weights.any()  # a rank's spare row has no weight
        loss = (F.softplus(-relevance) * weights)[batch.scored].sum()
        loss = loss + part.prompt_weight * F.softplus(relevance[in_prompt]).sum()
        if part.ordinary is not None:
            text = self.ordinary.rows.batch(part.ordinary).to(weights.device)
            relevance = self.editor.relevance_of(self._memorise(text, self.ordinary[text]))
            share = _ORDINARY_EVERY / world().num_processes  # every rank reads the same rows
            loss = loss + share * F.softplus(relevance[text.mask]).mean()
        return loss

    @torch.no_grad()
    def _centre(self, store: StateStore) -> None:
        (lm,) = self.frozen
        size = _CENTRING_TOKENS // self.editor.taps
        ids = []
        features = []
        for group in store.rows.sample(size, self.stream.recipe.micro_tokens):
            batch = store.rows.batch(group).to(lm.device)
            ids.append(batch.input_ids[batch.mask])
            features.append(store[batch][batch.mask])
        self.editor.centre(lm.get_output_embeddings().weight, torch.cat(ids), torch.cat(features))
