"""What the marks learn of a task's answers: a whole label at once, or else one token at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.rows import Indices, TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.routers import mix_bits
from ..ranks import map_shared
from .editing import ALL_RIGHT, EditorBatch
from .label_trie import label_numbers
from .marking import VALIDATION_TOKENS, MarksObjective, action_weights
from .sampled_softmax import answer_tokens, counted
from .teacher_forcing import score_tokens, weighted_loss

# Without the pointer, the marks also name the token and foresee the next two, with these weights.
# Pointing is quicker to learn, and would starve an answer that has to be worked out, such as one
# more than a value in the text.
_NAMING_WEIGHTS = (1, 0.5, 0.5)
_AHEAD = len(_NAMING_WEIGHTS) - 1
_OFTEN = 20  # rows whose prompt lacks a token of their answer; with fewer, it is only pointed at
_LEAST_DOUBT = 0.05
_WHOLE_ANSWERS_BATCH = 1024  # tokens


def objective_for(model: PrismeForCausalLM) -> type[MarksObjective]:
    return LabelObjective if model.editor.marks.classify else TokenObjective


class LabelObjective(MarksObjective):
    """Token by token, a label such as `upper-left` would take over twice the steps to learn."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.editor.marks.say_only_labels()
        self.numbers = self._numbers(self.rows)

    def trains(self, name: str) -> bool:
        return super().trains(name) and not name.startswith(("marks.write.", "marks.aim."))

    def head_at(self, step: int) -> None:
        """Its loss needs no LM head."""

    def answer_loss(
        self, batch: TokenBatch, positions: Tensor, totals: list[Tensor], part: EditorBatch
    ) -> Tensor:
        wanted = self.numbers[part.micro.batch.rows].repeat(len(totals))
        logits = self._logits(torch.cat(totals))
        losses = F.cross_entropy(logits, wanted, ignore_index=-1, reduction="none")
        return (losses * action_weights(totals)).sum()

    @torch.no_grad()
    def scores_on(
        self, rows: TokenRows, total: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        def run(group: Indices) -> tuple[int, float]:
            wanted = self._numbers(rows[group])
            logits = self._logits(total(rows.batch(group).to(wanted.device)))
            loss = F.cross_entropy(logits, wanted, ignore_index=-1, reduction="sum")
            return int((logits.argmax(-1) == wanted).sum()), float(loss)

        right, losses = zip(*map_shared(run, rows.by_length(VALIDATION_TOKENS)), strict=True)
        return sum(right) / len(rows), sum(losses) / len(rows)

    def _numbers(self, rows: TokenRows) -> Tensor:
        """Of their labels; -1 for an answer that is none."""
        numbers = label_numbers(self.editor.probe, rows.answers())
        return torch.tensor(numbers, device=self.frozen[0].device)

    def _logits(self, total: Tensor) -> Tensor:
        return self.editor.marks.classify(self.editor.reading_of(total).summary).float()


class TokenObjective(MarksObjective):
    """Marks are computed anew for each token of an answer, so a step samples one from each row.

    It favours those that the previous token predicts badly.
    """

    def __init__(self, model: PrismeForCausalLM, *arguments: Any) -> None:
        super().__init__(model, *arguments)
        size = len(head_weight_of(model.backbone))
        known = self.editor.reader.answer_ids.cpu().long()
        known = known[known >= 0]
        self.ahead = nn.Linear(self.editor.marks.reading_size, _AHEAD * max(1, len(known)))
        for weight in self.ahead.parameters():
            nn.init.zeros_(weight)
        places = torch.full((size,), -100).index_copy(0, known, torch.arange(len(known)))
        self.places: Tensor = places.to(model.device)  # of each token among the known answers
        self.is_worked_out = worked_out(self.rows, size).to(model.device)
        self.doubts = doubts_after(self.rows, size).to(model.device)
        write = self.editor.marks.write
        if not write.weight.any():
            # New marks start with the answers at their shares, far above all other tokens.
            counts = torch.from_numpy(np.bincount(answer_tokens(self.rows), minlength=size))[known]
            write.bias.data[: len(known)] = ((counts + 1) / counts.sum()).log() + math.log(size) + 2

    def thinkers(self, batch: TokenBatch, seeds: Tensor) -> Tensor:
        reach = (self.doubts[batch.input_ids] * batch.scored).cumsum(1)
        drawn = (mix_bits(mix_bits(seeds + 1)) % 2**20 + 0.5) / 2**20
        return (reach < drawn[:, None] * reach[:, -1:]).sum(1)

    def answer_loss(
        self, batch: TokenBatch, positions: Tensor, totals: list[Tensor], part: EditorBatch
    ) -> Tensor:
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

    def scores_on(
        self, rows: TokenRows, total: Callable[[TokenBatch], Tensor]
    ) -> tuple[float, float]:
        return self.token_scores(rows, lambda batch: self.editor.marked(total(batch)))

    @torch.no_grad()
    def is_right_throughout(self) -> bool:
        """A check scores one token of each row. At 99 % of those, a long answer is often wrong."""
        if not (self.validation and self.stream.recipe.least_gain):
            return True
        rows = self.validation.rows
        wrong = 0
        for group in rows.by_length(_WHOLE_ANSWERS_BATCH):  # the longest first, which fail soonest
            wrong += self._wrong_answers(rows, group)
            if wrong > (1 - ALL_RIGHT) * len(rows):
                return False
        return True

    def _wrong_answers(self, rows: TokenRows, group: Indices) -> int:
        (lm,) = self.frozen
        batch = rows.batch(group).to(lm.device)
        memory = self.memory(self.validation if self.is_checked_with_states else None, batch)
        budget = max(self.editor.settings.training_budgets)
        places = batch.scored.nonzero()
        totals = [
            self.totals(memory, some[:, 1], budget, sequences=some[:, 0])[-1]
            for some in places.split(self.editor.tokens_at_once(memory.length))
        ]
        answers = self.editor.marked(torch.cat(totals))
        _, right = score_tokens(lm, answers, batch.targets[batch.scored], self.sampler(rows[group]))
        return len(places[~right, 0].unique())

    def _naming_loss(self, total: Tensor, wanted: Tensor) -> Tensor:
        """`wanted` is [tokens, 3]: places among the known answers, or -100."""
        summary = self.editor.reading_of(total).summary
        foreseen = self.ahead(summary).view(len(summary), -1, _AHEAD)
        named = self.editor.marks.write(summary)[:, : foreseen.shape[1], None]
        losses = F.cross_entropy(torch.cat([named, foreseen], -1), wanted, reduction="none")
        return (losses * losses.new_tensor(_NAMING_WEIGHTS)).sum()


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
