"""A few steps of LoRA on a fitted task, straight after the fit and under the same load."""

import time

from prisme_hf.scoring.loading import load_lm
from prisme_hf.study.folder import Run
from prisme_hf.systems.registry import SYSTEMS
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import flushing_denormals, make_optimiser
from prisme_hf.training.lora import lora_of_rank, without_casts
from prisme_hf.training.stream import Stream, TrainingRows

STEPS = 8  # one pool of batches, from the shortest to the longest


def lora_pace(run: Run) -> float:
    """Core-seconds for a token."""
    config = run.config
    lm = load_lm(run.backbone, config.backbone.dtype)
    rows = run.inputs.rows("all-training")
    recipe = SYSTEMS["lora-tuned"].recipe(config, len(rows))
    lora_of_rank(lm, config.lora_tuned.rank)
    objective = LanguageObjective(lm, Stream(TrainingRows(rows), recipe, [1], 0))
    optimiser = make_optimiser(objective, recipe)
    steps = [objective.draw(number) for number in range(STEPS)]
    with flushing_denormals(), without_casts(lm):
        objective(steps[0].parts[-1]).backward()  # a warm-up
        started = time.process_time()
        for step in steps:
            optimiser.zero_grad()
            for part in step.parts:
                objective(part).backward()
            optimiser.step()
    return (time.process_time() - started) / sum(step.tokens for step in steps)
