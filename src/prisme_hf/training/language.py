"""Stage A, and the baselines that change a model's own weights: plain next-token loss."""

import re
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..evaluation.forcing import final_states, weighted_loss
from ..evaluation.operations import backbone_operations
from ..model.backbone import decoder_of
from .loop import Objective
from .stream import Lesson, Step, Stream

LORA_SCALE = 2


class LanguageObjective(Objective):
    """Trains whichever weights of `lm` are not frozen. Dropout stays off, so a resume is exact."""

    def __init__(self, lm: PreTrainedModel, stream: Stream) -> None:
        super().__init__()
        self.lm, self.stream = lm.eval(), stream
        passes = 3 if lm.get_output_embeddings().weight.requires_grad else 2
        self.flops_per_token = passes * backbone_operations(lm, stream.recipe.text_length // 2)

    def draw(self, step: int) -> Step[Lesson]:
        return self.stream[step]

    def takes_muon(self, name: str, weight: Tensor) -> bool:
        tables = [m.weight for m in self.lm.modules() if isinstance(m, nn.Embedding)]
        tables.append(self.lm.get_output_embeddings().weight)
        return weight.ndim == 2 and not any(weight is table for table in tables)

    def forward(self, lesson: Lesson) -> Tensor:
        batch, weights = lesson.batch.to(self.lm.device), lesson.weights.to(self.lm.device)
        counted = batch.mask if self.stream.recipe.prompt_weight else batch.scored
        hidden = final_states(self.lm, batch)[counted]
        return weighted_loss(self.lm, hidden, batch.targets[counted], weights[counted])


def matched_lora(lm: PreTrainedModel, parameters: int) -> PeftModel:
    """LoRA on every linear layer of the decoder, with ranks that add up to `parameters`."""
    layers: dict[str, Any] = dict(decoder_of(lm).named_modules(prefix=lm.base_model_prefix))
    costs = {
        name: sum(layer.weight.shape)
        for name, layer in layers.items()
        if isinstance(layer, nn.Linear | Conv1D)
    }
    rank, left = divmod(parameters, sum(costs.values()))
    ranks = dict.fromkeys(costs, rank)
    for name in sorted(costs, key=lambda name: -costs[name]):
        if costs[name] <= 2 * left:  # one more rank brings the total closer
            ranks[name], left = rank + 1, left - costs[name]
    targets = [name for name in ranks if ranks[name]]
    rank = max(rank, 1)
    raised = [re.escape(name) for name in targets if ranks[name] > rank]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=LORA_SCALE * rank,
        rank_pattern=dict.fromkeys(raised, rank + 1),
        alpha_pattern=dict.fromkeys(raised, LORA_SCALE * (rank + 1)),
        target_modules=targets,
        fan_in_fan_out=isinstance(layers[targets[0]], Conv1D),
    )
    return get_peft_model(lm, config)
