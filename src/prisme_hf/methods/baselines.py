"""The backbone, and the rivals that have no editor."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..config.study import StudyConfig
from ..data.burying import Haystack
from ..data.drills import MOST_DRILLS, write_drills
from ..data.examples import Example, Messages
from ..errors import PrismeError
from ..evaluation.operations import training_operations
from ..model.settings import STUDY_BUDGETS
from ..ranks import in_lockstep, world
from ..training.language import LanguageObjective
from ..training.loop import train
from ..training.lora import (
    TunedObjective,
    lora_of_rank,
    lora_of_size,
    train_at_best_rate,
    until_it_stalls,
    without_casts,
)
from ..training.recipe import Recipe
from ..training.stream import Stream, TrainingRows
from .inputs import Inputs
from .registry import SUBJECT, Cost, Setup, Stages, SystemSpec, register_system
from .sizing import (
    MATCH_TOLERANCE,
    decoder_parameters,
    editor_parameters,
    llama_config,
    planned_parameters,
    planned_tokens,
    pointer_parameters,
)

SHOTS = 5


@register_system
class Frozen(SystemSpec):
    """The backbone: pretrained, or trained here in stage A."""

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
        return {"A": train(objective, recipe, setup.context.part("A"))}

    def cost(self, config: StudyConfig) -> Cost:
        if config.backbone.pretrained:
            return Cost()
        parameters = decoder_parameters(self.shape(config))
        tokens = planned_tokens(config.backbone_training)
        return Cost(parameters, config.backbone_training.steps, tokens, 6 * parameters * tokens)


@register_system
class Matched(Frozen):
    """A plain decoder with the editor's parameters added, trained by the backbone's recipe."""

    name = "matched"
    is_size_matched = True
    reads_frozen_states = False

    def check(self, config: StudyConfig) -> None:
        if config.backbone.pretrained:
            raise PrismeError("a pretrained backbone has no matched decoder; leave it out")

    def shape(self, config: StudyConfig, vocab_size: int | None = None) -> PreTrainedConfig:
        spec = config.backbone
        widening = round(editor_parameters(config, spec.width) / (3 * spec.width * spec.layers))
        # Prefer a size that hardware likes, where that still matches.
        aligned = round(widening / 32) * 32
        is_close = abs(aligned - widening) < 0.6 * MATCH_TOLERANCE * widening
        return llama_config(config, vocab_size, aligned if is_close else widening)

    def for_timing(self, config: StudyConfig, backbone: PreTrainedModel) -> Any:
        return AutoModelForCausalLM.from_config(self.shape(config)).to(backbone.device).eval()


@register_system
class Continued(SystemSpec):
    """The whole backbone, trained on for the adapters' steps: more training, and no thinking."""

    name = "continued"

    def cost(self, config: StudyConfig) -> Cost:
        _, steps, tokens, _ = super().cost(config)
        parameters = planned_parameters(config)
        return Cost(parameters, steps, tokens, 6 * parameters * tokens)


@register_system
class FiveShot(SystemSpec):
    """The frozen backbone, with five worked examples before each prompt."""

    name = "five-shot"
    title = "The frozen model with five examples"
    stages = ("A",)
    is_seeded = False

    def build(self, setup: Setup) -> None:
        """It has no weights. Prompts that would not fit are refused now, before any training."""
        for split in setup.inputs.task.split_names():
            setup.inputs.encode(self.as_asked(setup.inputs.task.split(split), setup.inputs))

    def train(self, model: None, setup: Setup) -> Stages:
        return {}

    def cost(self, config: StudyConfig) -> Cost:
        return Cost()

    def as_asked(self, examples: Sequence[Example], inputs: Inputs) -> list[Example]:
        """The first five training examples, which come in no particular order, serve for all."""
        shots = [shot for shot in inputs.examples["training"] if shot.prompt][:SHOTS]
        separated = map(inputs.prompting.separated, shots)
        opening = "".join(f"{shot.prompt}{shot.answer}\n\n" for shot in separated)
        turns: Messages = []
        for shot in shots:
            turns += [turn for turn in shot.turns() if turn["role"] != "system"]
            turns.append(shot.answer_turn())
        is_chat = inputs.prompting.chat or any(isinstance(shot.prompt, list) for shot in shots)

        def prompt_of(example: Example) -> str | Messages:
            if isinstance(example.prompt, str) and not is_chat:
                return opening + example.prompt
            own = example.turns()
            start = int(own[0]["role"] == "system")
            return own[:start] + turns + own[start:]

        return [replace(e, prompt=prompt_of(e)) if e.prompt else e for e in examples]


@register_system
class Lora(SystemSpec):
    """LoRA with as many parameters as the editor, on the adapters' stream."""

    name = "lora"
    section = "lora"
    is_size_matched = True

    def build(self, setup: Setup) -> PeftModel:
        lm = setup.load_backbone()
        size = editor_parameters(setup.config, lm.config.get_text_config().hidden_size)
        if setup.config.adapter_training.points and setup.inputs.prompting.spans:
            size += pointer_parameters(setup.config)  # which the editor may or may not come to need
        torch.manual_seed(setup.seed)  # again, since the lines above may draw numbers
        return lora_of_size(lm, size)

    def recipe(self, config: StudyConfig) -> Recipe:
        return config.adapter_training.model_copy(update=config.lora.model_dump(exclude_none=True))


@register_system
class LoraInEqualTime(Lora):
    """The matched LoRA, given as many seconds as PRISME's stages and its states took."""

    name = "lora-time"
    needs = (SUBJECT, Lora.name)

    def train(self, model: PeftModel, setup: Setup) -> Stages:
        allowed = sum(stage["seconds"] for stage in setup.stages_of(SUBJECT).values())
        pace = setup.stages_of(Lora.name)["B"]
        steps = max(1, round(allowed * pace["steps"] / pace["seconds"]))
        recipe = self.recipe(setup.config).model_copy(update={"steps": steps})
        return self.fine_tune(model, setup, recipe)


@register_system
class TunedLora(SystemSpec):
    """The LoRA that a user would train instead: tuned, and trained until it stops improving."""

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
        return until_it_stalls(
            rows, spec.batch_size, spec.max_epochs, spec.patience, spec.micro_tokens
        )

    def cost(self, config: StudyConfig) -> Cost:
        with torch.device("meta"):
            lm = AutoModelForCausalLM.from_config(llama_config(config))
            added, _ = lora_of_rank(lm, config.lora_tuned.rank).get_nb_trainable_parameters()
        return super().cost(config)._replace(parameters=added)

    def train(self, model: PeftModel, setup: Setup) -> Stages:
        """It has no controller, so it also learns from the rows that PRISME's controller gets."""
        spec = setup.config.lora_tuned
        rows = setup.inputs.rows("all-training")
        if spec.buries:
            rows = Haystack(setup.inputs.tokenizer, rows).half_buried(setup.seed)
        stream = Stream(TrainingRows(rows), self.recipe(setup.config, len(rows)), [1], setup.seed)
        validation = setup.inputs.rows("validation")
        objective = TunedObjective(model.get_base_model(), stream, validation)
        stages = {"drills": self._drill(model, setup)} if spec.drill_steps else {}
        job = setup.context.part("B")
        stages["B"] = train_at_best_rate(objective, spec.learning_rates, job, spec.max_core_hours)
        return stages

    def record(self, model: PeftModel, stages: Stages) -> dict[str, Any]:
        """It is charged only for any drills, and for the chosen rate up to its best checkpoint."""
        return {
            "core_seconds": sum(own.get("best", own)["core_seconds"] for own in stages.values())
        }

    def _drill(self, model: PeftModel, setup: Setup) -> dict[str, Any]:
        """At the middle one of its rates."""
        spec = setup.config.lora_tuned
        inputs = setup.inputs
        count = min(spec.drill_steps * spec.batch_size, MOST_DRILLS)
        drills = write_drills(inputs.examples["training"], inputs.tokenizer, count, setup.seed)
        rate = median_low(spec.learning_rates)
        changes = {"steps": spec.drill_steps, "check_every": 0, "learning_rate": rate}
        recipe = self.recipe(setup.config, count).model_copy(update=changes)
        stream = Stream(TrainingRows(drills), recipe, [1], setup.seed)
        objective = LanguageObjective(model.get_base_model(), stream)
        with without_casts(objective.lm):
            return train(objective, recipe, setup.context.part("drills"))
