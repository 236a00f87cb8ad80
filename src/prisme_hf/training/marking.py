"""Stage B's second half: the marks learn to answer with no help from h or from the glance.

Beside an easier path they would be starved, since hops are learned late. Each token needs marks of
its own, so a row lends one answer token to a step: mostly one that is in doubt.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..data.rows import TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.routers import mix_bits
from .editing import GlanceObjective, ShortlistedBatch, dropout
from .forcing import weighted_loss
from .recipe import Recipe
from .shortlist import answer_tokens, counted
from .states import StateStore
from .stream import Stream
from .validation import Check, validation_scores

_RATE_FACTOR = 4
_PASSES = 12
_FEW_ROWS = 3000  # with more, dropout only slows the learning of hops
_AMPLE_STEPS = 6000
_EACH_ACTION = 0.3  # the weight of the mean loss after every action, beside the last one's
# Without the pointer, the marks also name the token and foresee the next two, with these weights.
# Pointing is quicker to learn, and would starve an answer that has to be worked out, such as one
# more than a value in the text. And `upper` is only half of `upper-left`.
_NAMING_WEIGHTS = (1, 0.5, 0.5)
_AHEAD = len(_NAMING_WEIGHTS) - 1
_OFTEN = 20  # rows whose prompt lacks a token of their answer; with fewer, it is only pointed at
_STEPS_OF_GRACE = 200
_LEAST_DOUBT = 0.05
_CODE_DROPOUT = 0.1
_VALIDATION_TOKENS = 2048  # of a batch


def marks_recipe(recipe: Recipe, rows: int) -> Recipe:
    """From the glance's. Narrow layers take a higher rate, and hops take more steps to learn."""
    changes = {
        "learning_rate": _RATE_FACTOR * recipe.learning_rate,
        "warmup_steps": min(recipe.warmup_steps, 20),
        "weight_decay": 0.1,
        "length_pool": 8,
        "text_rows": 0,
        "micro_tokens": 4 * recipe.micro_tokens,  # a mark is far smaller than the features
        "feature_dropout": recipe.feature_dropout * min(1, _FEW_ROWS / rows),
        "average_steps": min(100, recipe.steps // 4),
        "sampled_tokens": recipe.sampled_tokens // 3,
    }
    if recipe.check_every:  # validation will end it
        passes = _PASSES * math.ceil(rows / recipe.batch_size)
        steps = max(
            recipe.steps, min(max(passes, 2 * recipe.steps), 4 * recipe.steps, _AMPLE_STEPS)
        )
        changes |= {"steps": steps, "check_every": recipe.check_every * steps // recipe.steps}
    return recipe.model_copy(update=changes)


class MarksObjective(GlanceObjective):
    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        states: list[StateStore],
        validation: StateStore | None = None,
    ) -> None:
        super().__init__(model, stream, states, validation)
        rows = stream.data.examples
        size = len(model.backbone.get_output_embeddings().weight)
        known = self.editor.reader.answer_ids.cpu().long()
        known = known[known >= 0]
        self.ahead = nn.Linear(self.editor.marks.reading_size, _AHEAD * len(known))
        for weight in self.ahead.parameters():
            nn.init.zeros_(weight)
        places = torch.full((size,), -100).index_copy(0, known, torch.arange(len(known)))
        self.places: Tensor = places.to(model.device)  # of each token among the known answers
        self.is_worked_out = worked_out(rows, size).to(model.device)
        self.doubts = doubts_after(rows, size).to(model.device)
        self.digests: dict[StateStore, dict[int, Tensor]] = {}
        write = self.editor.marks.write
        if not write.weight.any():  # new: the answers start at their shares, far above the rest
            counts = torch.from_numpy(np.bincount(answer_tokens(rows), minlength=size))[known]
            write.bias.data[: len(known)] = ((counts + 1) / counts.sum()).log() + math.log(size) + 2

    def trains(self, part: str) -> bool:
        return part == "marks"

    def forward(self, part: ShortlistedBatch) -> Tensor:
        (lm,) = self.frozen
        micro = part.micro
        batch = micro.batch.to(lm.device)
        seeds = micro.route_seeds.to(lm.device)
        columns = self._lent(batch, seeds)
        totals = self._totals(self.states[0], batch, columns, micro.budget, seeds)
        share = float(micro.weights.any()) / self.stream.recipe.batch_size  # a spare row has none

        later = columns[:, None] + torch.arange(1 + _AHEAD, device=lm.device)
        targets, is_scored = (
            F.pad(tensor, (0, _AHEAD)).gather(1, later) for tensor in (batch.targets, batch.scored)
        )
        weights = torch.full((micro.budget, len(columns)), _EACH_ACTION / micro.budget).to(
            lm.device
        )
        weights[-1] += 1
        answers = self.editor.marked(torch.cat(totals))
        wanted = targets[:, 0].repeat(micro.budget)
        loss = weighted_loss(lm, answers, wanted, weights.flatten(), part.shortlist)
        is_scored[:, 0] &= self.is_worked_out[targets[:, 0]]
        wanted = self.places[targets].where(is_scored, -100)
        return share * (loss + self._naming_loss(totals[-1], wanted))

    def _naming_loss(self, total: Tensor, wanted: Tensor) -> Tensor:
        """`wanted` is [tokens, 3]: places among the known answers, or -100."""
        thought = total[:, : self.ahead.in_features]
        foreseen = self.ahead(thought).view(len(thought), -1, _AHEAD)
        named = self.editor.marks.write(thought)[:, : foreseen.shape[1], None]
        losses = F.cross_entropy(torch.cat([named, foreseen], -1), wanted, reduction="none")
        return (losses * losses.new_tensor(_NAMING_WEIGHTS)).sum()

    def validate(self) -> tuple[float, float]:
        if (store := self.validation) is None:
            return super().validate()
        budget = max(self.editor.settings.training_budgets)

        def marked(batch: TokenBatch) -> Tensor:
            columns = batch.scored.nonzero()[:, 1]
            return self.editor.marked(self._totals(store, batch, columns, budget)[-1])

        return self._lent_scores(store, marked)

    def is_hopeless(self, checks: Sequence[Check]) -> bool:
        """Far behind the glance, as on long answers, whose wording takes the backbone's help."""
        is_due = sum(check["step"] >= _STEPS_OF_GRACE for check in checks) == 1
        if not (is_due and (store := self.validation)):
            return False
        _, glance = self._lent_scores(store, lambda batch: self.edited(batch, store[batch], 0))
        return checks[-1]["loss"] > 2 * glance + 1

    def _lent_scores(
        self, store: StateStore, states: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        """(exact match, loss) on one token of each row, always the same."""

        def narrow(batch: TokenBatch) -> TokenBatch:
            lent = F.one_hot(self._lent(batch, batch.rows), batch.mask.shape[1])
            return replace(batch, scored=lent.bool())

        return validation_scores(*self.frozen, store.rows, states, narrow, _VALIDATION_TOKENS)

    def _lent(self, batch: TokenBatch, seeds: Tensor) -> Tensor:
        """The column of one answer token of each row."""
        reach = (self.doubts[batch.input_ids] * batch.scored).cumsum(1)
        drawn = (mix_bits(mix_bits(seeds + 1)) % 2**20 + 0.5) / 2**20
        return (reach < drawn[:, None] * reach[:, -1:]).sum(1)

    @torch.no_grad()
    def _digests(self, store: StateStore, batch: TokenBatch) -> Tensor:
        """Those of stored rows are kept, being a small part of their states' size."""
        kept = self.digests.setdefault(store, {})
        rows = batch.rows.tolist()
        if all(row in kept for row in rows):
            return pad_sequence([kept[row] for row in rows], True).to(batch.mask.device).float()
        reader = self.editor.reader
        with self.precision():
            digests = reader.digest(reader.standardised(store[batch])).half()
        for row, digest in zip(rows, digests.cpu(), strict=True):
            if row < store.stored_rows:
                kept[row] = digest[: store.rows.lengths[row] - 1].clone()
        return digests.float()

    def _totals(
        self,
        store: StateStore,
        batch: TokenBatch,
        columns: Tensor,
        budget: int,
        seeds: Tensor | None = None,
    ) -> list[Tensor]:
        """sum(Z) after each action."""
        editor = self.editor
        size = editor.settings.code_size
        rates = torch.tensor([_CODE_DROPOUT, self.stream.recipe.feature_dropout]).to(columns.device)
        kept = dropout(seeds, 2 * size, rates.repeat_interleave(size))
        memory = self.read(
            batch, self._digests(store, batch), partial(editor.marks.read, kept=kept)
        )
        rows = torch.arange(len(columns), device=columns.device)
        no_states = memory.terms.new_zeros(len(rows), 0)  # the marks never read h
        start = editor.empty_workspace(memory, rows, columns, no_states)
        results = editor.actions(memory, start, self.router(seeds), budget)
        with self.precision():
            return [result.workspace.total for result in results]


def worked_out(rows: TokenRows, vocabulary: int) -> Tensor:
    """For each token, whether answers often need it where there is none to copy."""
    rows = counted(rows)
    absent = [token for p, a in map(rows.pair, range(len(rows))) for token in set(a) - set(p)]
    return torch.tensor(absent, dtype=torch.long).bincount(minlength=vocabulary) >= _OFTEN


def doubts_after(rows: TokenRows, vocabulary: int) -> Tensor:
    """For each token, the chance that two answers which follow it go on differently."""
    pairs = answer_tokens(rows, back=1) * vocabulary + answer_tokens(rows)
    distinct, counts = np.unique(pairs, return_counts=True)
    seen, agreeing = (
        np.bincount(distinct // vocabulary, weights, vocabulary)
        for weights in (counts, counts * (counts - 1))
    )
    return torch.from_numpy(1 + _LEAST_DOUBT - agreeing / (seen * (seen - 1) + 1)).float()
