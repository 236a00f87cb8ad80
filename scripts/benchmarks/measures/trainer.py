"""Stage A's loop against transformers' Trainer: the same model, batches and optimiser."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import random_backbone
from transformers import PrinterCallback, Trainer, TrainingArguments

from prisme_hf.data.rows import TokenRows
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import TrainingJob, make_optimiser, train
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.stream import Stream, TrainingRows

from . import Figures, Options, summary

# The backbone of configs/quick.yaml.
SHAPE = {"vocab_size": 600, "hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 192}
SHAPE |= {"num_attention_heads": 4, "initializer_range": 0.06}


def measure(options: Options) -> Figures:
    turns, sizes = options.size((3, (8, 128, 60)), (1, (2, 16, 4)))
    ratios = [
        tokens_per_second(True, *sizes) / tokens_per_second(False, *sizes) for _ in range(turns)
    ]
    return {"stage A's tokens a second, over `Trainer`'s": summary(ratios)}


def tokens_per_second(ours: bool, batch: int, length: int, steps: int) -> float:
    """From one step's forward pass to the next, so that neither set-up nor saving counts."""
    lm = random_backbone(**SHAPE)
    recipe = Recipe(steps=steps, batch_size=batch, checkpoint_seconds=1e9)
    times = []
    ids = np.random.default_rng(0).integers(lm.config.vocab_size, size=steps * batch * length + 1)
    objective = LanguageObjective(
        lm, Stream(TrainingRows(TokenRows.windows(ids, length)), recipe, [1], 0)
    )
    lm.model.register_forward_pre_hook(lambda *_: times.append(time.perf_counter()))
    with tempfile.TemporaryDirectory() as folder:
        if ours:
            train(objective, recipe, TrainingJob(Path(folder), "stage A"))
        else:
            rows = [
                {"input_ids": row, "labels": row}
                for row in torch.from_numpy(ids[1:]).view(-1, length)
            ]
            quiet = {
                "report_to": [],
                "save_strategy": "no",
                "disable_tqdm": True,
                "use_cpu": not torch.cuda.is_available(),
            }
            arguments = TrainingArguments(folder, batch, max_steps=steps, **quiet)
            optimisers = (make_optimiser(objective, recipe), None)
            trainer = Trainer(lm, arguments, train_dataset=rows, optimizers=optimisers)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
    return batch * length / np.diff(times)[1:].mean()
