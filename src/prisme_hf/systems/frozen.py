"""The backbone: pretrained, or trained here in stage A."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from ..config.study import StudyConfig
from ..errors import PrismeError
from ..model.settings import STUDY_BUDGETS
from ..ranks import in_lockstep, world
from ..scoring.operations import training_operations
from ..training.language import LanguageObjective
from ..training.loop import train
from ..training.stream import Stream
from .registry import register_system
from .sizing import decoder_parameters, llama_config, planned_tokens
from .spec import Cost, Setup, Stages, SystemSpec


@register_system
class Frozen(SystemSpec):
    name = "frozen"
    stages = ("A",)
    is_seeded = False
    reads_frozen_states = True

    def shape(self, config: StudyConfig, vocab_size: int | None = None) -> PreTrainedConfig:
        return llama_config(config, vocab_size)

    def build(self, setup: Setup) -> Any:
        if setup.config.backbone.pretrained:
            return None  # its weights stay where they are
        if in_lockstep():
            raise PrismeError("FSDP shards frozen backbones only; run stage A with another config")
        shape = self.shape(setup.config, len(setup.inputs.tokenizer))
        return AutoModelForCausalLM.from_config(shape)

    def train(self, model: Any, setup: Setup) -> Stages:
        if model is None:
            return {}
        recipe = setup.config.backbone_training
        stream = Stream(setup.inputs.backbone_rows(), recipe, STUDY_BUDGETS, setup.seed)
        validation = setup.inputs.rows("validation") if recipe.check_every else None
        operations = training_operations(model, recipe.text_length)
        is_on_gpu = world().device.type == "cuda"
        objective = LanguageObjective(model, stream, validation, operations, is_on_gpu)
        return {"A": train(objective, recipe, setup.job.part("A"))}

    def cost(self, config: StudyConfig) -> Cost:
        if config.backbone.pretrained:
            return Cost()
        parameters = decoder_parameters(self.shape(config))
        tokens = planned_tokens(config.backbone_training)
        return Cost(parameters, config.backbone_training.steps, tokens, 6 * parameters * tokens)
