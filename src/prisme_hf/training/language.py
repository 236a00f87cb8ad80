"""Stage A, and the baselines that change a model's own weights: plain next-token loss."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..cpu_attention import quick_pass
from ..data.rows import TokenBatch, TokenRows
from ..model.backbone import head_weight_of
from .loop import Objective
from .stream import MicroBatch, Step, Stream
from .teacher_forcing import final_states, weighted_loss
from .validation import validation_scores


class LanguageObjective(Objective):
    """Trains whichever weights of `lm` are not frozen. Dropout stays off, so a resume is exact."""

    runs_backbone = True

    def __init__(
        self,
        lm: PreTrainedModel,
        stream: Stream,
        validation: TokenRows | None = None,
        flops_per_token: float | None = None,
        is_tuned_for_gpus: bool = False,
    ) -> None:
        super().__init__()
        self.lm = lm.eval()
        self.stream = stream
        self.validation = validation
        self.flops_per_token = flops_per_token
        self.allows_tf32 = is_tuned_for_gpus
        # Batches vary in shape, so one graph is made for all.
        self.decode = (
            torch.compile(final_states, dynamic=True) if is_tuned_for_gpus else final_states
        )

    def draw(self, step: int) -> Step[MicroBatch]:
        return self.stream[step]

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        tables = [m.weight for m in self.lm.modules() if isinstance(m, nn.Embedding)]
        tables.append(head_weight_of(self.lm))
        return weight.ndim == 2 and not any(weight is table for table in tables)

    def forward(self, part: MicroBatch) -> Tensor:
        batch = part.batch.to(self.lm.device)
        weights = part.weights.to(self.lm.device)
        counted = batch.mask if self.stream.recipe.prompt_weight else batch.scored
        hidden = self._states(batch)[counted]
        return weighted_loss(self.lm, hidden, batch.targets[counted], weights[counted])

    def validate(self) -> tuple[float, float]:
        if self.validation is None:
            return super().validate()
        return validation_scores(self.lm, self.validation, lambda b: self._states(b)[b.scored])

    def _states(self, batch: TokenBatch) -> Tensor:
        # Adapters keep their weights in float32, and are faster computing as the backbone does.
        is_16_bit = self.lm.dtype == torch.bfloat16
        mixed = torch.autocast(self.lm.device.type, torch.bfloat16) if is_16_bit else nullcontext()
        with mixed, quick_pass(self.lm, batch.input_ids):
            return self.decode(self.lm, batch)
