"""The marks on drills, before they meet the task's rows."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from .editing import EditorBatch
from .marking import MarksObjective, action_weights
from .recipe import Recipe
from .states import StateStore
from .stream import Stream
from .validation import Check

DRILL_BUDGETS = (3, 4, 5)
CHECKED_DRILLS = 200
_CHECK_EVERY = 50
_SHORT_FIRST = 0.25  # of the steps
_LEARNED = 0.95  # the share of the checked drills at which the rate starts to decay


def drill_recipe(marks: Recipe) -> Recipe:
    """From the marks' own."""
    changes = {"steps": marks.drill_steps, "check_every": _CHECK_EVERY, "average_steps": 20}
    return marks.model_copy(
        update=changes | {"curriculum": 0, "short_first": _SHORT_FIRST, "sampled_tokens": 0}
    )


class DrillObjective(MarksObjective):
    """The marks answer by pointing alone, and only the drills' own tokens compete.

    `states` are the task's, and serve only to fit the editor's normalisation.
    """

    def __init__(
        self, model: PrismeForCausalLM, stream: Stream, states: list[StateStore], checked: TokenRows
    ) -> None:
        super().__init__(model, stream, states)
        self.checked = checked
        self.reads_states = False
        tokens = np.union1d(stream.data.examples.ids, checked.ids)
        head_weight = head_weight_of(model.backbone)
        self.tokens = torch.from_numpy(tokens).long().to(model.device)
        self.head_weight = head_weight.detach()[tokens].float().to(model.device)

    def trains(self, name: str) -> bool:
        return super().trains(name) and not name.startswith(("marks.write.", "marks.classify."))

    def answer_loss(
        self, batch: TokenBatch, positions: Tensor, totals: list[Tensor], part: EditorBatch
    ) -> Tensor:
        wanted = self._wanted(batch, positions).repeat(len(totals))
        losses = F.cross_entropy(self._logits(torch.cat(totals)), wanted, reduction="none")
        return (losses * action_weights(totals)).sum()

    @torch.no_grad()
    def validate(self) -> tuple[float, float]:
        """On the first token of each answer."""
        batch = self.checked.batch(np.arange(len(self.checked))).to(self.tokens.device)
        positions = self.thinkers(batch, batch.rows)
        logits = self._logits(
            self.totals(self.memory(None, batch), positions, max(DRILL_BUDGETS))[-1]
        )
        wanted = self._wanted(batch, positions)
        is_right = logits.argmax(-1) == wanted
        return float(is_right.float().mean()), float(F.cross_entropy(logits, wanted))

    def best_of(self, checks: Sequence[Check]) -> Check:
        return checks[-1]

    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        """A plateau never ends the drills, since hops are learned late and suddenly."""
        return checks[-1]["exact_match"] >= _LEARNED

    def is_finished(self, checks: Sequence[Check]) -> bool:
        """They always end with the decay of the rate."""
        return False

    def _answer_tokens(self) -> Tensor:
        return torch.zeros(0, dtype=torch.long)

    def _wanted(self, batch: TokenBatch, positions: Tensor) -> Tensor:
        return torch.searchsorted(self.tokens, batch.targets.gather(1, positions[:, None])[:, 0])

    def _logits(self, total: Tensor) -> Tensor:
        code = self.editor.reading_of(total).code
        return F.linear(self.editor.reader.copied(code), self.head_weight)
