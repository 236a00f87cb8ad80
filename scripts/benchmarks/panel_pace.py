"""A few steps of LoRA and of the editor on a fitted task, one after the other, in core-seconds."""

import tempfile
import time
from pathlib import Path

import numpy as np

from prisme_hf import PrismeForCausalLM
from prisme_hf.data.written import cost_of_writing
from prisme_hf.scoring.loading import load_lm
from prisme_hf.study.folder import Run
from prisme_hf.systems.registry import SYSTEMS
from prisme_hf.training.editing import EditorObjective
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import flushing_denormals, make_optimiser
from prisme_hf.training.lora import lora_of_rank, without_casts
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

STEPS = 8  # for LoRA, one pool of batches, from the shortest to the longest
SAMPLE_ROWS = 200  # whose states are computed


def paces(run: Run) -> dict[str, float]:
    """`states` is for all the rows whose states a fit stores, scaled up from a sample."""
    config = run.config
    lm = load_lm(run.backbone, config.backbone.dtype)
    sample = run.inputs.rows("training")[:SAMPLE_ROWS]
    parts = ("training", "validation", "controller")
    stored = np.concatenate([run.inputs.rows(part).lengths for part in parts])
    with tempfile.TemporaryDirectory() as folder:
        model = PrismeForCausalLM.from_backbone(lm, **config.editor)
        states, ordinary = (
            StateStore(lm, rows, Path(folder), config.states_cap_gb, model.editor.taps)
            for rows in (sample, run.inputs.ordinary_text())
        )
        budgets = model.config.training_budgets
        stream = Stream(TrainingRows(sample), config.adapter_training, budgets, 0)
        editor = per_token(EditorObjective(model, stream, [states], ordinary=ordinary))

    rows = run.inputs.rows("all-training")
    stream = Stream(TrainingRows(rows), SYSTEMS["lora-tuned"].recipe(config, len(rows)), [1], 0)
    lora_of_rank(lm, config.lora_tuned.rank)
    with without_casts(lm):
        lora = per_token(LanguageObjective(lm, stream))
    return {
        "states": states.cost["core_seconds"] * stored.sum() / sample.lengths.sum(),
        "ordinary_text": cost_of_writing(run.written)["core_seconds"]
        + ordinary.cost["core_seconds"],
        "editor_per_token": editor,
        "lora_per_token": lora,
    }


def per_token(objective: EditorObjective | LanguageObjective) -> float:
    optimiser = make_optimiser(objective, objective.stream.recipe)
    steps = [objective.draw(number) for number in range(STEPS)]
    with flushing_denormals():
        objective(steps[0].parts[-1]).backward()  # a warm-up
        started = time.process_time()
        for step in steps:
            optimiser.zero_grad()
            for part in step.parts:
                objective(part).backward()
            optimiser.step()
    return (time.process_time() - started) / sum(step.tokens for step in steps)
