"""Stage B: the editor learns at forced budgets, along random routes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..evaluation.forcing import memorise, weighted_loss
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.routers import RandomRouter
from .loop import Objective
from .states import StateStore
from .stream import Lesson, Step, Stream

_CENTRING_TOKENS = 32_768
# These set scales or read the vocabulary, which an orthogonal update does badly.
_ADAMW_LAYERS = ("note_token", "write", "gate", "match")


class EditorObjective(Objective):
    def __init__(self, model: PrismeForCausalLM, stream: Stream, states: list[StateStore]) -> None:
        super().__init__()
        self.editor, self.stream, self.states = model.editor.requires_grad_(), stream, states
        self.editor.controller.requires_grad_(False)
        self.frozen = (model.backbone,)  # in a tuple, out of the reach of gradient exchange
        if not self.editor.is_centred:
            self._centre(states[0])

    def draw(self, step: int) -> Step[Lesson]:
        return self.stream[step]

    def takes_muon(self, name: str, weight: Tensor) -> bool:
        *_, layer, kind = name.split(".")
        return kind == "weight" and layer not in _ADAMW_LAYERS

    def forward(self, lesson: Lesson) -> Tensor:
        (lm,) = self.frozen
        batch = lesson.batch.to(lm.device)
        hidden = self.states[lesson.source][batch]
        rows, columns = batch.scored.nonzero().unbind(1)
        seeds = lesson.route_seeds.to(lm.device)[rows]
        router = RandomRouter(self.editor, partial(logits_of, lm), seeds)
        memory, states = memorise(lm, self.editor, batch, hidden), hidden[rows, columns].float()
        edited, _ = self.editor.think(memory, rows, columns, states, router, lesson.budget)
        weights = lesson.weights.to(lm.device)[rows, columns]
        return weighted_loss(lm, edited, batch.targets[rows, columns], weights)

    @torch.no_grad()
    def _centre(self, store: StateStore) -> None:
        (lm,), rows = self.frozen, store.rows
        order = np.random.default_rng(0).permutation(len(rows))
        sample = order[: 1 + np.searchsorted(rows.lengths[order].cumsum(), _CENTRING_TOKENS)]
        ids, hidden = [], []
        for group in rows[sample].by_length(self.stream.recipe.micro_tokens):
            batch = rows.batch(sample[group]).to(lm.device)
            ids.append(batch.input_ids[batch.mask])
            hidden.append(store[batch][batch.mask])
        self.editor.centre(lm.get_output_embeddings().weight, torch.cat(ids), torch.cat(hidden))
