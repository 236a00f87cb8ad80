"""The LoRA that a user would train instead: tuned, and trained until it stops improving."""

from collections.abc import Sequence
from typing import Any

import torch
from peft import PeftModel

from ..config.study import StudyConfig
from ..training.language import LanguageObjective
from ..training.lora import lora_of_rank, train_at_best_rate, until_it_stalls
from ..training.recipe import Recipe
from ..training.stream import Stream, TrainingRows
from .registry import register_system
from .spec import Setup, Stages, SystemSpec


@register_system
class TunedLora(SystemSpec):
    name = "lora-tuned"
    section = "lora_tuned"
    decodes_as_backbone = True

    def seeds(self, config: StudyConfig) -> Sequence[int]:
        return config.seeds[: config.lora_tuned.max_seeds]

    def build(self, setup: Setup) -> PeftModel:
        lm = setup.load_backbone()
        torch.manual_seed(setup.seed)  # again, since loading a backbone may draw numbers
        return lora_of_rank(lm, setup.config.lora_tuned.rank)

    def recipe(self, config: StudyConfig, rows: int | None = None) -> Recipe:
        spec = config.lora_tuned
        rows = rows or config.data.adapter_items
        return until_it_stalls(rows, spec.batch_size, spec.max_epochs, spec.patience)

    def train(self, model: PeftModel, setup: Setup) -> Stages:
        """It has no controller, so it also learns from the rows that PRISME's controller gets."""
        rows = setup.inputs.rows("all-training")
        stream = Stream(TrainingRows(rows), self.recipe(setup.config, len(rows)), [1], setup.seed)
        validation = setup.inputs.rows("validation")
        objective = LanguageObjective(model.get_base_model(), stream, validation)
        rates = setup.config.lora_tuned.learning_rates
        return {"B": train_at_best_rate(objective, rates, setup.job.part("B"))}

    def record(self, model: PeftModel, stages: Stages) -> dict[str, Any]:
        """It is charged only for the chosen rate, up to its best checkpoint."""
        return {"core_seconds": stages["B"].get("best", stages["B"])["core_seconds"]}
