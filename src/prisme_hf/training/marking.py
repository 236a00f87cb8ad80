"""The marks learn to answer with no help from h or from the glance.

Beside an easier path they would be starved, since hops are learned late. What they are to answer
is up to a subclass: a drill, or one of the kinds in `marks_losses.py`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..data.burying import PROSE_TOKENS, Haystack
from ..data.rows import Indices, TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.marks import MarkMemory
from ..model.memory import position_ids_of
from ..model.salience import REACH, salience_logits
from .components import Components
from .editing import ALL_RIGHT, RECALLED_ROWS, EditorBatch, PartObjective, dropout
from .recipe import Recipe
from .states import StateStore
from .stream import SHORTEST_SHARE, MicroBatch, Stream
from .teacher_forcing import scored_places
from .validation import Check, validation_scores

_RATE_FACTOR = 4
_PASSES = 12
_FEW_ROWS = 3000  # with more, dropout only slows the learning of hops
_AMPLE_STEPS = 6000
_SHORT_FIRST = 0.3  # of the steps
_EACH_ACTION = 0.3  # the weight of the mean loss after every action, beside the last one's
_STEPS_OF_GRACE = 200
_CODE_DROPOUT = 0.1
VALIDATION_TOKENS = 4096  # of a batch
_LEARNED = 0.02  # a validation loss at which the rate decays; at half of it, training ends
_NEARLY_ALL = 0.98  # an exact match
_BEYOND_A_POINTER = 0.8  # an exact match
_GAIN_FROM_DEPTH = 0.1  # in exact match
_HOPELESS_GAP = 1.5  # nats
_GUESSED_LENGTHS = 4  # of a span
_ASIDE_RATE = 0.12
# Where a task has asides, salience learns from rows of its own, with more of both. On those the
# marks would not learn to hop.
_PROSE_TOKENS_APART = 128
_ASIDE_RATE_APART = 0.3
_PROSE_MARGIN = 4.0
_SALIENCE_WARM_UP = 100  # steps
_PUSH_STEPS = 300
_FAINTEST_PUSH = 0.05
_LASTING_PUSH = 2.0  # on a word that only the task has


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
    specificity: Tensor  # of the same tokens, as in `Asides`; 0 where a task has no asides


class MarksObjective(PartObjective):
    """The marks read the backbone's states only if `states` has all the rows of the stream.

    With a `haystack`, every second batch is buried in its prose, and is read without states.
    """

    has_spans = False  # for answers, which a pointer could give instead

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
        self.components = cache(partial(Components, self.editor.reader))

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
        buried = self._buried(micro) if is_buried else None
        batch = buried.batch if buried else micro.batch.to(lm.device)
        store = self.states[0] if self.reads_states and not is_buried else None
        memory = self.memory(store, batch, seeds)
        if is_warming_up:
            memory = replace(memory, votes=torch.ones_like(memory.votes))  # every token counts
        positions = self.thinkers(batch, seeds)
        totals = self.totals(memory, positions, micro.budget, seeds)
        loss = self.answer_loss(batch, positions, totals, part)
        has_asides = bool(self.haystack and self.haystack.asides)
        if buried and not has_asides:
            loss = loss + salience_loss(memory.votes, buried, part.step)
        elif buried or is_warming_up:
            apart = self._buried(micro, is_apart=has_asides)
            loss = loss + salience_loss(self._votes(apart.batch), apart, part.step)
        return loss * float(micro.weights.any()) / self.stream.recipe.batch_size  # 0 if spare

    def _buried(self, micro: MicroBatch, is_apart: bool = False) -> BuriedBatch:
        assert self.haystack
        device = self.frozen[0].device
        rows = self.rows[micro.batch.rows.numpy()]
        tokens = _PROSE_TOKENS_APART if is_apart else PROSE_TOKENS
        rate = _ASIDE_RATE_APART if is_apart else _ASIDE_RATE
        buried, masks = self.haystack.bury(rows, micro.route_seeds.numpy(), tokens, aside_rate=rate)
        is_prose = pad_sequence([torch.from_numpy(mask) for mask in masks], batch_first=True)
        batch = buried.batch(np.arange(len(buried)))
        specificity = torch.zeros(is_prose.shape)
        if asides := self.haystack.asides:
            ids = batch.input_ids[:, : is_prose.shape[1]]
            specificity = torch.from_numpy(asides.specificity)[ids].float()
        return BuriedBatch(batch.to(device), is_prose.to(device), specificity.to(device))

    def _votes(self, batch: TokenBatch) -> Tensor:
        head_weight = head_weight_of(self.frozen[0])
        new = self.editor.reader(head_weight, batch.input_ids, position_ids_of(batch.mask))
        return self.editor.marks.salience(new)

    def answer_loss(
        self, batch: TokenBatch, positions: Tensor, totals: list[Tensor], part: EditorBatch
    ) -> Tensor:
        """Summed over rows. `totals` has sum(Z) after each action, of the tokens at `positions`."""
        raise NotImplementedError

    def thinkers(self, batch: TokenBatch, seeds: Tensor) -> Tensor:
        """The one position of each row that has a loss; by default its prompt's last."""
        return batch.scored.int().argmax(1)

    def scores_on(
        self, rows: TokenRows, total: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        """(exact match, loss). `total` gives the last sum(Z) of each row of a batch."""
        raise NotImplementedError

    @property
    def is_checked_with_states(self) -> bool:
        return self.reads_states and not self.haystack

    def validate(self) -> tuple[float, float]:
        if self.validation is None:
            return super().validate()
        return self.scores(self.is_checked_with_states)

    def scores(self, with_states: bool, budget: int | None = None) -> tuple[float, float]:
        """(exact match, loss) of the validation rows; by default at the largest training budget."""
        assert self.validation is not None
        store = self.validation if with_states else None
        return self.marks_scores(self.validation.rows, store, budget)

    def training_loss(self) -> float:
        store = self.states[0] if self.is_checked_with_states else None
        return self.marks_scores(self.rows[:RECALLED_ROWS], store)[1]

    def marks_scores(
        self,
        rows: TokenRows,
        store: StateStore | None,
        budget: int | None = None,
        only: Indices | None = None,
    ) -> tuple[float, float]:
        actions = budget or max(self.editor.settings.training_budgets)
        chosen = np.arange(len(rows)) if only is None else only

        def total(batch: TokenBatch) -> Tensor:
            positions = self.thinkers(batch, batch.rows)
            as_stored = replace(batch, rows=batch.rows.new_tensor(chosen)[batch.rows])
            return self.totals(self.memory(store, as_stored), positions, actions)[-1]

        return self.scores_on(rows[chosen], total)

    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        last = checks[-1]
        is_all_right = bool(self.stream.recipe.least_gain) and last["exact_match"] >= ALL_RIGHT
        has_learned = (is_all_right or last["loss"] < _LEARNED) and self.is_right_throughout()
        return has_learned or super().has_converged(checks, patience)

    def is_finished(self, checks: Sequence[Check]) -> bool:
        """With nothing left to learn, salience included, or with no hope of learning."""
        last = checks[-1]
        if last["loss"] < _LEARNED / 2:
            return (not self.haystack or last["step"] >= _PUSH_STEPS) and self.is_right_throughout()
        is_due = sum(check["step"] >= _STEPS_OF_GRACE for check in checks) == 1
        is_hopeless = (
            is_due and self.is_far_behind(last["loss"]) and self._is_far_behind_on_short_rows()
        )
        return is_hopeless or self.has_memorised(checks)

    def is_right_throughout(self) -> bool:
        """Whether whole answers bear out a check that found next to nothing wrong."""
        return True

    def is_far_behind(self, loss: float) -> bool:
        """Of the frozen model or of a guess, as on long answers and on real text."""
        store = self.validation
        assert store is not None
        if loss < _HOPELESS_GAP:
            return False
        _, frozen = self.token_scores(
            store.rows, lambda batch: scored_places(batch, store[batch])[2]
        )
        rows = store.rows
        guess = np.log(_GUESSED_LENGTHS * rows.prompt_lengths).sum() / rows.answer_lengths.sum()
        return loss > (min(frozen, guess) if self.has_spans else frozen) + _HOPELESS_GAP

    def _is_far_behind_on_short_rows(self) -> bool:
        """Where those come first, the others may have words that the marks are yet to meet."""
        assert self.validation is not None
        rows = self.validation.rows
        short = np.flatnonzero(rows.lengths <= np.quantile(self.rows.lengths, SHORTEST_SHARE))
        if not (self.stream.recipe.short_first and len(short)):
            return True
        store = self.validation if self.is_checked_with_states else None
        return self.is_far_behind(self.marks_scores(rows, store, only=short)[1])

    def needs_no_help(self, exact_match: float) -> bool:
        """Whether it answers nearly every row, or follows chains, which no other part can."""
        if self.has_spans and exact_match < _BEYOND_A_POINTER:
            return False
        after_one_action, _ = self.scores(with_states=False, budget=1)
        return exact_match >= _NEARLY_ALL or exact_match >= after_one_action + _GAIN_FROM_DEPTH

    def token_scores(
        self, rows: TokenRows, states: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        """(exact match, loss) on one token of each row, always the same."""

        def narrow(batch: TokenBatch) -> TokenBatch:
            sampled = F.one_hot(self.thinkers(batch, batch.rows), batch.mask.shape[1])
            return replace(batch, scored=sampled.bool())

        return validation_scores(
            *self.frozen, rows, states, narrow, VALIDATION_TOKENS, self.sampler
        )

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
            with self.precision():
                components = self.components(store)[batch]
        return self.read(batch, components, partial(self.editor.marks.read, kept=kept))

    def totals(
        self,
        memory: MarkMemory,
        positions: Tensor,
        budget: int,
        seeds: Tensor | None = None,
        sequences: Tensor | None = None,
    ) -> list[Tensor]:
        """sum(Z) after each action. By default, `positions` has one for each sequence."""
        if sequences is None:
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
    too, unless the answers need it. It lasts on the words that are specific to a freely worded
    task, so that those keep their marks among words that are new.
    """
    is_prose = buried.is_prose
    positions = torch.arange(votes.shape[1], device=votes.device)  # a row is one text
    logits = salience_logits(votes, positions)[:, : is_prose.shape[1]]
    positions = positions[: is_prose.shape[1]]
    is_settled = positions <= buried.batch.scored.int().argmax(1, keepdim=True) - REACH

    def row_means(losses: Tensor, wanted: Tensor) -> Tensor:
        wanted = wanted & is_settled
        return (losses * wanted).sum(1) / wanted.sum(1).clamp(min=1)

    fading = max(_FAINTEST_PUSH, 1 - step / _PUSH_STEPS)
    upwards = (_LASTING_PUSH * buried.specificity).clamp(min=fading)
    prose = row_means(F.softplus(logits + _PROSE_MARGIN), is_prose)
    return (prose + row_means(upwards * F.softplus(-logits), ~is_prose)).sum()
