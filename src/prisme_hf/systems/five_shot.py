"""The frozen backbone, with five worked examples before each prompt."""

from collections.abc import Sequence
from dataclasses import replace

from ..config.study import StudyConfig
from ..data.examples import Example, Messages
from .inputs import Inputs
from .registry import register_system
from .spec import Cost, Setup, Stages, SystemSpec

SHOTS = 5


@register_system
class FiveShot(SystemSpec):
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
