"""The marks learn to answer with no help from h or from the glance.

Beside an easier path they would be starved, since hops are learned late. Marks are computed for
each target token, so a step samples one target from each example, favouring those that the
previous token predicts badly.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..data.burying import Haystack
from ..data.rows import TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.marks import MarkMemory
from ..model.memory import position_ids_of
from ..model.routers import mix_bits
from ..model.salience import LOOK_AHEAD, salience_logits
from .editing import ALL_RIGHT, RECALLED_ROWS, EditorBatch, PartObjective, dropout
from .recipe import Recipe
from .sampled_softmax import answer_tokens, counted
from .states import StateStore
from .stream import MicroBatch, Stream
from .teacher_forcing import scored_places, weighted_loss
from .validation import Check, validation_scores

_RATE_FACTOR = 4
_PASSES = 12
_FEW_ROWS = 3000  # with more, dropout only slows the learning of hops
_AMPLE_STEPS = 6000
_SHORT_FIRST = 0.3  # of the steps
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
_VALIDATION_TOKENS = 4096  # of a batch
_LEARNED = 0.02  # a validation loss at which the rate decays; at half of it, training ends
_NEARLY_ALL = 0.98  # an exact match
_GAIN_FROM_DEPTH = 0.1  # in exact match
_HOPELESS_GAP = 1.5  # nats
_PROSE_TOKENS = 48  # in a buried row
_PROSE_MARGIN = 4.0
_SALIENCE_WARM_UP = 100  # steps
_PUSH_STEPS = 300
_FAINTEST_PUSH = 0.05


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
    if recipe.buries:  # short stories are mostly shallow, and have the least prose of their own
        changes["short_first"] = _SHORT_FIRST
    if recipe.check_every:  # validation will end it
        passes = _PASSES * math.ceil(rows / recipe.batch_size)
        steps = max(
            recipe.steps, min(max(passes, 2 * recipe.steps), 4 * recipe.steps, _AMPLE_STEPS)
        )
        changes |= {"steps": steps, "check_every": recipe.check_every * steps // recipe.steps}
    return recipe.model_copy(update=changes)


class BuriedBatch(NamedTuple):
    batch: TokenBatch
    is_prose: Tensor  # [batch, positions of the longest prompt]


class MarksObjective(PartObjective):
    """The marks read the backbone's states only if `states` has all the rows of the stream.

    With a `haystack`, every second batch is buried in its prose, and is read without states.
    """

    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        states: list[StateStore],
        validation: StateStore | None = None,
        haystack: Haystack | None = None,
    ) -> None:
        self.haystack = haystack
        super().__init__(model, stream, states, validation)
        self.rows = rows = stream.data.examples
        self.reads_states = len(states[0].rows) == len(rows)
        size = len(model.backbone.get_output_embeddings().weight)
        known = self.editor.reader.answer_ids.cpu().long()
        known = known[known >= 0]
        self.ahead = nn.Linear(self.editor.marks.reading_size, _AHEAD * max(1, len(known)))
        for weight in self.ahead.parameters():
            nn.init.zeros_(weight)
        places = torch.full((size,), -100).index_copy(0, known, torch.arange(len(known)))
        self.places: Tensor = places.to(model.device)  # of each token among the known answers
        self.is_worked_out = worked_out(rows, size).to(model.device)
        self.doubts = doubts_after(rows, size).to(model.device)
        self.components: dict[StateStore, dict[int, Tensor]] = {}
        write = self.editor.marks.write
        if write.weight.requires_grad and not write.weight.any():
            # New marks start with the answers at their shares, far above all other tokens.
            counts = torch.from_numpy(np.bincount(answer_tokens(rows), minlength=size))[known]
            write.bias.data[: len(known)] = ((counts + 1) / counts.sum()).log() + math.log(size) + 2

    def trains(self, name: str) -> bool:
        if name.startswith("marks.salience."):
            return self.haystack is not None
        return name.startswith("marks.")

    def forward(self, part: EditorBatch) -> Tensor:
        (lm,) = self.frozen
        micro = part.micro
        seeds = micro.route_seeds.to(lm.device)
        # New salience is erratic, and would undo what the drills taught. So it first learns apart.
        is_warming_up = self.haystack is not None and part.step < _SALIENCE_WARM_UP
        is_buried = self.haystack is not None and part.step % 2 == 0 and not is_warming_up
        buried = self._buried(micro) if is_warming_up or is_buried else None
        batch = buried.batch if buried and is_buried else micro.batch.to(lm.device)
        store = self.states[0] if self.reads_states and not is_buried else None
        memory = self.memory(store, batch, seeds)
        if is_warming_up:
            memory = replace(memory, votes=torch.ones_like(memory.votes))  # every token counts
        positions = self._sampled_targets(batch, seeds)
        totals = self.totals(memory, positions, micro.budget, seeds)
        loss = self.answer_loss(batch, positions, totals, part)
        if buried:
            votes = memory.votes if is_buried else self._votes(buried.batch)
            loss = loss + salience_loss(votes, buried, part.step)
        return loss * float(micro.weights.any()) / self.stream.recipe.batch_size  # 0 if spare

    def _buried(self, micro: MicroBatch) -> BuriedBatch:
        assert self.haystack
        device = self.frozen[0].device
        rows = self.rows[micro.batch.rows.numpy()]
        buried, masks = self.haystack.bury(rows, micro.route_seeds.numpy(), _PROSE_TOKENS)
        is_prose = pad_sequence([torch.from_numpy(mask) for mask in masks], batch_first=True)
        return BuriedBatch(buried.batch(np.arange(len(buried))).to(device), is_prose.to(device))

    def _votes(self, batch: TokenBatch) -> Tensor:
        head_weight = self.frozen[0].get_output_embeddings().weight
        new = self.editor.reader(head_weight, batch.input_ids, position_ids_of(batch.mask))
        return self.editor.marks.salience(new)

    def answer_loss(
        self, batch: TokenBatch, positions: Tensor, totals: list[Tensor], part: EditorBatch
    ) -> Tensor:
        """Summed over rows. `totals` has sum(Z) after each action, of the tokens at `positions`."""
        (lm,) = self.frozen
        later = positions[:, None] + torch.arange(1 + _AHEAD, device=lm.device)
        targets, is_scored = (
            F.pad(tensor, (0, _AHEAD)).gather(1, later) for tensor in (batch.targets, batch.scored)
        )
        answers = self.editor.marked(torch.cat(totals))
        wanted = targets[:, 0].repeat(len(totals))
        loss = weighted_loss(lm, answers, wanted, action_weights(totals), part.head)
        is_scored[:, 0] &= self.is_worked_out[targets[:, 0]]
        return loss + self._naming_loss(totals[-1], self.places[targets].where(is_scored, -100))

    def _naming_loss(self, total: Tensor, wanted: Tensor) -> Tensor:
        """`wanted` is [tokens, 3]: places among the known answers, or -100."""
        summary = self.editor.reading_of(total).summary
        foreseen = self.ahead(summary).view(len(summary), -1, _AHEAD)
        named = self.editor.marks.write(summary)[:, : foreseen.shape[1], None]
        losses = F.cross_entropy(torch.cat([named, foreseen], -1), wanted, reduction="none")
        return (losses * losses.new_tensor(_NAMING_WEIGHTS)).sum()

    def validate(self) -> tuple[float, float]:
        if self.validation is None:
            return super().validate()
        return self.scores(with_states=self.reads_states and not self.haystack)

    def scores(self, with_states: bool, budget: int | None = None) -> tuple[float, float]:
        """(exact match, loss) of the validation rows; by default at the largest training budget."""
        assert self.validation is not None
        store = self.validation if with_states else None
        return self._marks_scores(self.validation.rows, store, budget)

    def training_loss(self) -> float:
        store = self.states[0] if self.reads_states and not self.haystack else None
        return self._marks_scores(self.rows[:RECALLED_ROWS], store)[1]

    def _marks_scores(
        self, rows: TokenRows, store: StateStore | None, budget: int | None = None
    ) -> tuple[float, float]:
        actions = budget or max(self.editor.settings.training_budgets)

        def marked(batch: TokenBatch) -> Tensor:
            positions = batch.scored.nonzero()[:, 1]
            return self.editor.marked(
                self.totals(self.memory(store, batch), positions, actions)[-1]
            )

        return self._sampled_scores(rows, marked)

    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        last = checks[-1]
        is_all_right = bool(self.stream.recipe.least_gain) and last["exact_match"] >= ALL_RIGHT
        return is_all_right or last["loss"] < _LEARNED or super().has_converged(checks, patience)

    def is_finished(self, checks: Sequence[Check]) -> bool:
        """With nothing left to learn, salience included, or with no hope of learning."""
        last = checks[-1]
        if last["loss"] < _LEARNED / 2:
            return not self.haystack or last["step"] >= _PUSH_STEPS
        is_due = sum(check["step"] >= _STEPS_OF_GRACE for check in checks) == 1
        return (is_due and self.is_far_behind(last)) or self.has_memorised(checks)

    def is_far_behind(self, check: Check) -> bool:
        """Of the frozen model, as on long answers, whose wording takes the backbone's help."""
        store = self.validation
        assert store is not None
        if check["loss"] < _HOPELESS_GAP:
            return False
        _, frozen = self._sampled_scores(
            store.rows, lambda batch: scored_places(batch, store[batch])[2]
        )
        return check["loss"] > frozen + _HOPELESS_GAP

    def needs_no_help(self, exact_match: float) -> bool:
        """Whether it answers nearly every row, or follows chains, which no other part can."""
        after_one_action, _ = self.scores(with_states=False, budget=1)
        return exact_match >= _NEARLY_ALL or exact_match >= after_one_action + _GAIN_FROM_DEPTH

    def _sampled_scores(
        self, rows: TokenRows, states: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        """(exact match, loss) on one token of each row, always the same."""

        def narrow(batch: TokenBatch) -> TokenBatch:
            sampled = F.one_hot(self._sampled_targets(batch, batch.rows), batch.mask.shape[1])
            return replace(batch, scored=sampled.bool())

        return validation_scores(
            *self.frozen, rows, states, narrow, _VALIDATION_TOKENS, self.sampler
        )

    def _sampled_targets(self, batch: TokenBatch, seeds: Tensor) -> Tensor:
        """The position of one answer token of each row."""
        reach = (self.doubts[batch.input_ids] * batch.scored).cumsum(1)
        drawn = (mix_bits(mix_bits(seeds + 1)) % 2**20 + 0.5) / 2**20
        return (reach < drawn[:, None] * reach[:, -1:]).sum(1)

    @torch.no_grad()
    def _components(self, store: StateStore, batch: TokenBatch) -> Tensor:
        """The states' principal components. Those of stored rows are small, and are kept."""
        kept = self.components.setdefault(store, {})
        rows = batch.rows.tolist()
        if all(row in kept for row in rows):
            return pad_sequence([kept[row] for row in rows], True).to(batch.mask.device).float()
        reader = self.editor.reader
        with self.precision():
            components = reader.principal_components(reader.standardised(store[batch])).half()
        for row, own in zip(rows, components.cpu(), strict=True):
            if row < store.stored_rows:
                kept[row] = own[: store.rows.lengths[row] - 1].clone()
        return components.float()

    def memory(
        self, store: StateStore | None, batch: TokenBatch, seeds: Tensor | None = None
    ) -> MarkMemory:
        """With no `store`, from the tokens alone. `seeds` are those of dropout."""
        size = self.editor.settings.code_size
        device = batch.mask.device
        rates = torch.tensor([_CODE_DROPOUT, self.stream.recipe.feature_dropout], device=device)
        kept = dropout(seeds, 2 * size, rates.repeat_interleave(size))
        if store is None:
            components = torch.zeros(*batch.mask.shape, size, device=device)
        else:
            components = self._components(store, batch)
        return self.read(batch, components, partial(self.editor.marks.read, kept=kept))

    def totals(
        self, memory: MarkMemory, positions: Tensor, budget: int, seeds: Tensor | None = None
    ) -> list[Tensor]:
        """sum(Z) after each action."""
        sequences = torch.arange(len(positions), device=positions.device)
        no_states = memory.codes.new_zeros(len(positions), 0)  # the marks never read h
        start = self.editor.empty_workspace(memory, sequences, positions, no_states)
        results = self.editor.actions(memory, start, self.router(seeds), budget)
        with self.precision():
            return [result.workspace.total for result in results]


def action_weights(totals: list[Tensor]) -> Tensor:
    """Of the loss after each action, for `torch.cat(totals)`."""
    weights = totals[0].new_full((len(totals), len(totals[0])), _EACH_ACTION / len(totals))
    weights[-1] += 1
    return weights.flatten().float()


def salience_loss(votes: Tensor, buried: BuriedBatch, step: int) -> Tensor:
    """Pushes prose well below the least salience, and the rows' own tokens up; summed over rows.

    The push upwards soon becomes faint, so that prose which the rows have of their own is dropped
    too, unless the answers need it.
    """
    is_prose = buried.is_prose
    logits = salience_logits(votes)[:, : is_prose.shape[1]]
    positions = torch.arange(is_prose.shape[1], device=votes.device)
    is_settled = positions <= buried.batch.scored.int().argmax(1, keepdim=True) - LOOK_AHEAD

    def row_means(losses: Tensor, wanted: Tensor) -> Tensor:
        wanted = wanted & is_settled
        return (losses * wanted).sum(1) / wanted.sum(1).clamp(min=1)

    upwards = max(_FAINTEST_PUSH, 1 - step / _PUSH_STEPS)
    prose = row_means(F.softplus(logits + _PROSE_MARGIN), is_prose)
    return (prose + upwards * row_means(F.softplus(-logits), ~is_prose)).sum()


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
