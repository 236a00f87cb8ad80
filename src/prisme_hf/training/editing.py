"""Stage B: the editor learns at forced budgets, along random routes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Batch
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.routers import RandomRouter, Router
from .forcing import memorise, weighted_loss
from .loop import Objective
from .states import StateStore
from .stream import MicroBatch, Step, Stream
from .validation import validation_scores

_CENTRING_TOKENS = 32_768
# These set scales or read the vocabulary, which an orthogonal update does badly.
_ADAMW_LAYERS = ("note_token", "write", "gate", "match")


class EditorObjective(Objective):
    """`states` has a store for each of the stream's sources."""

    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        states: list[StateStore],
        validation: StateStore | None = None,
    ) -> None:
        super().__init__()
        self.editor = model.editor.requires_grad_()
        self.editor.controller.requires_grad_(False)
        self.stream = stream
        self.states = states
        self.validation = validation
        self.frozen = (model.backbone,)  # in a tuple, so that it is no submodule to synchronise
        if not self.editor.is_centred:
            self._centre(states[0])

    def draw(self, step: int) -> Step[MicroBatch]:
        return self.stream[step]

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        *_, layer, kind = name.split(".")
        return kind == "weight" and layer not in _ADAMW_LAYERS

    def forward(self, part: MicroBatch) -> Tensor:
        (lm,) = self.frozen
        batch = part.batch.to(lm.device)
        seeds = part.route_seeds.to(lm.device)[batch.scored.nonzero()[:, 0]]
        router = RandomRouter(self.editor, partial(logits_of, lm), seeds)
        edited = self._edited(batch, self.states[part.source], router, part.budget)
        weights = part.weights.to(lm.device)[batch.scored]
        return weighted_loss(lm, edited, batch.targets[batch.scored], weights)

    def validate(self) -> tuple[float, float]:
        """At the largest budget that it trains at."""
        if self.validation is None:
            return super().validate()
        (lm,) = self.frozen
        router = Router(self.editor, partial(logits_of, lm))
        budget = max(self.editor.settings.training_budgets)
        edited = partial(self._edited, store=self.validation, router=router, budget=budget)
        return validation_scores(lm, self.validation.rows, edited)

    def _edited(self, batch: Batch, store: StateStore, router: Router, budget: int) -> Tensor:
        """h' at the batch's scored positions."""
        (lm,) = self.frozen
        hidden = store[batch]
        memory = memorise(lm, self.editor, batch, hidden)
        rows, columns = batch.scored.nonzero().unbind(1)
        states = hidden[rows, columns].float()
        return self.editor.think(memory, rows, columns, states, router, budget)[0]

    @torch.no_grad()
    def _centre(self, store: StateStore) -> None:
        (lm,) = self.frozen
        rows = store.rows
        order = np.random.default_rng(0).permutation(len(rows))
        sample = order[: 1 + np.searchsorted(rows.lengths[order].cumsum(), _CENTRING_TOKENS)]
        ids = []
        hidden = []
        for group in rows[sample].by_length(self.stream.recipe.micro_tokens):
            batch = rows.batch(sample[group]).to(lm.device)
            ids.append(batch.input_ids[batch.mask])
            hidden.append(store[batch][batch.mask])
        self.editor.centre(lm.get_output_embeddings().weight, torch.cat(ids), torch.cat(hidden))
