"""Training on a GPU, at the 103M shape: stage A against `Trainer`, and the editor against LoRA."""

import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

from harness import random_rows

from prisme_hf import PrismeForCausalLM
from prisme_hf.fitting.defaults import TRAINING_BUDGETS, default_sections
from prisme_hf.ranks import world
from prisme_hf.training.editing import GlanceObjective
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import Objective, make_optimiser
from prisme_hf.training.lora import lora_of_rank, until_it_stalls, without_casts
from prisme_hf.training.marking import marks_recipe
from prisme_hf.training.marks_losses import TokenObjective
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

from . import Figures, Options, summary
from .subjects import backbone_for
from .trainer import tokens_per_second
from .turns import take_turns

BATCH = 32
ROW = (60, 2)  # tokens of a prompt, and of its answer


def measure(options: Options) -> Figures:
    sizes = options.size((16, 1024, 14), (2, 16, 6))
    ours, theirs = (
        tokens_per_second(side, backbone_for(options), *sizes) for side in (True, False)
    )
    return {
        "stage A's tokens a second, over `Trainer`'s": summary([ours / theirs]),
        "stage A's thousands of tokens a second": summary([ours / 1000]),
    } | _against_lora(options)


def _against_lora(options: Options) -> Figures:
    """A step on the same 32 rows, with the recipes of `fit`. The editor's states are stored."""
    lm, tuned = (backbone_for(options).bfloat16() for _ in range(2))
    rows = random_rows(8 * BATCH, *ROW, lm.config.vocab_size)
    model = PrismeForCausalLM.from_backbone(lm)
    lora_of_rank(tuned, 8)
    glance = Recipe(**default_sections(100, BATCH, True)["adapter_training"], batch_size=BATCH)
    lora = until_it_stalls(len(rows), BATCH, 20, 2, glance.micro_tokens)

    def stream(recipe: Recipe) -> Stream:
        return Stream(TrainingRows(rows), recipe, TRAINING_BUDGETS, 0)

    with tempfile.TemporaryDirectory() as folder, without_casts(tuned):
        states = [StateStore(lm, rows, Path(folder), 1, model.editor.taps)]
        works = {"the glance": _stepping(GlanceObjective(model, stream(glance), states))}
        # A model of its own, since an objective freezes all that it does not train.
        model = PrismeForCausalLM.from_backbone(lm)
        marks = stream(marks_recipe(glance, len(rows)))
        works["the marks"] = _stepping(TokenObjective(model, marks, states))
        works["LoRA"] = _stepping(LanguageObjective(tuned, stream(lora)))
        seconds = take_turns(works, options.size(40, 2), warm_ups=8)
    lora_seconds = seconds.pop("LoRA")
    figures = {
        f"a step of {name}, over LoRA's": summary(s / lora_seconds) for name, s in seconds.items()
    }
    return figures | {"LoRA's milliseconds for a step": summary(1000 * lora_seconds)}


def _stepping(objective: Objective) -> Callable[[], None]:
    objective.to(world().device)
    optimiser = make_optimiser(objective, objective.stream.recipe)
    numbers = count()

    def step() -> None:
        for part in objective.draw(next(numbers)).parts:
            objective(part).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
