"""The matched LoRA, given as many seconds as all of PRISME's stages took, its states included."""

from peft import PeftModel

from .lora import Lora
from .registry import SUBJECT, register_system
from .spec import Setup, Stages


@register_system
class LoraInEqualTime(Lora):
    name = "lora-time"
    needs = (SUBJECT, Lora.name)

    def train(self, model: PeftModel, setup: Setup) -> Stages:
        allowed = sum(stage["seconds"] for stage in setup.stages_of(SUBJECT).values())
        pace = setup.stages_of(Lora.name)["B"]
        steps = max(1, round(allowed * pace["steps"] / pace["seconds"]))
        recipe = self.recipe(setup.config).model_copy(update={"steps": steps})
        return self.fine_tune(model, setup, recipe)
