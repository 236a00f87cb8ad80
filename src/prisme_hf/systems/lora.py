"""LoRA with as many parameters as the editor, on the adapters' stream."""

import torch
from peft import PeftModel

from ..config.study import StudyConfig
from ..training.lora import lora_of_size
from ..training.recipe import Recipe
from .registry import register_system
from .sizing import editor_parameters
from .spec import Setup, SystemSpec


@register_system
class Lora(SystemSpec):
    name = "lora"
    section = "lora"
    is_size_matched = True

    def build(self, setup: Setup) -> PeftModel:
        lm = setup.load_backbone()
        size = editor_parameters(setup.config, lm.config.get_text_config().hidden_size)
        torch.manual_seed(setup.seed)  # again, since the lines above may draw numbers
        return lora_of_size(lm, size)

    def recipe(self, config: StudyConfig) -> Recipe:
        return config.adapter_training.model_copy(update=config.lora.model_dump(exclude_none=True))
