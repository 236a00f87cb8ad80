"""A step on stored states against one of a LoRA as large, with short answers, at the 103M shape."""

import copy
import tempfile
from itertools import count
from pathlib import Path

from harness import begin, interleaved, random_backbone, random_rows

from prisme_hf import PrismeForCausalLM
from prisme_hf.ranks import world
from prisme_hf.systems.sizing import count_parameters
from prisme_hf.training.editing import GlanceObjective
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import Objective, make_optimiser
from prisme_hf.training.lora import lora_of_size
from prisme_hf.training.marking import MarksObjective
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

BATCH = 64


def main(folder: Path) -> None:
    lm = random_backbone().to(world().device)
    rows = random_rows(BATCH, 33, 2, 32768)
    adapted, model = copy.deepcopy(lm), PrismeForCausalLM.from_backbone(lm)
    lora_of_size(adapted, count_parameters(model.editor))

    def stream(optimiser: str) -> Stream:
        recipe = Recipe(
            batch_size=BATCH,
            optimiser=optimiser,
            micro_tokens=1200 if optimiser == "adamw" else 8192,
        )
        return Stream(TrainingRows(rows), recipe, [4, 5], 0)

    def stepper(objective: Objective) -> object:
        optimiser, steps = make_optimiser(objective, objective.stream.recipe), count()

        def step() -> None:
            for part in objective.draw(next(steps)).parts:
                objective(part).backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    stored = StateStore(lm, rows, folder, 1, model.editor.taps)
    seconds = interleaved(
        {
            "the glance": stepper(GlanceObjective(model, stream("muon"), [stored])),
            "the marks": stepper(MarksObjective(model, stream("muon"), [stored])),
            "LoRA": stepper(LanguageObjective(adapted, stream("adamw"))),
        },
        repeats=3,
    )
    for name, taken in seconds.items():
        print(
            f"{name}: {1000 * taken / BATCH:.1f} ms an example, "
            f"{seconds['LoRA'] / taken:.1f}x LoRA's speed"
        )


if __name__ == "__main__":
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
