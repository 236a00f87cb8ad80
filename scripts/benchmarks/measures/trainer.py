"""Stage A's loop against transformers' Trainer: the same model, batches and optimiser."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from harness import random_backbone
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainingArguments

from prisme_hf.data.rows import TokenRows
from prisme_hf.evaluation.latency import synchronised_time
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import TrainingContext, make_optimiser, train
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.stream import Stream, TrainingRows

from . import Figures, Options, summary

# The backbone of configs/quick.yaml.
SHAPE = {"vocab_size": 600, "hidden_size": 96, "num_hidden_layers": 3, "intermediate_size": 192}
SHAPE |= {"num_attention_heads": 4, "initializer_range": 0.06}


def measure(options: Options) -> Figures:
    turns, sizes = options.size((3, (8, 128, 60)), (1, (2, 16, 4)))
    ratios = []
    for _ in range(turns):
        ours, theirs = (
            tokens_per_second(side, random_backbone(**SHAPE), *sizes) for side in (True, False)
        )
        ratios.append(ours / theirs)
    return {"stage A's tokens a second, over `Trainer`'s": summary(ratios)}


def tokens_per_second(
    ours: bool, lm: PreTrainedModel, batch: int, length: int, steps: int
) -> float:
    """From one step's update to the next, so that neither set-up nor saving counts.

    On a GPU both sides are compiled, and use bfloat16 and TF32.
    """
    is_gpu = lm.device.type == "cuda"
    recipe = Recipe(
        steps=steps, batch_size=batch, micro_tokens=batch * length, checkpoint_seconds=1e9
    )
    times = []
    ids = np.random.default_rng(0).integers(lm.config.vocab_size, size=steps * batch * length + 1)
    stream = Stream(TrainingRows(TokenRows.windows(ids, length)), recipe, [1], 0)
    objective = LanguageObjective(lm, stream, is_tuned_for_gpus=is_gpu)

    def note(*_: object) -> None:
        times.append(synchronised_time())

    with tempfile.TemporaryDirectory() as folder, register_optimizer_step_pre_hook(note):
        if ours:
            train(objective, recipe, TrainingContext(Path(folder), "stage A", precision="bf16"))
        else:
            rows = [
                {"input_ids": row, "labels": row}
                for row in torch.from_numpy(ids[1:]).view(-1, length)
            ]
            quiet = {
                "report_to": [],
                "save_strategy": "no",
                "disable_tqdm": True,
                "use_cpu": not is_gpu,
            }
            tuned = dict.fromkeys(("bf16", "tf32", "torch_compile"), True) if is_gpu else {}
            arguments = TrainingArguments(folder, batch, max_steps=steps, **quiet, **tuned)
            optimisers = (make_optimiser(objective, recipe), None)
            trainer = Trainer(lm, arguments, train_dataset=rows, optimizers=optimisers)
            trainer.remove_callback(PrinterCallback)
            trainer.train()
    return batch * length / np.diff(times)[2:].mean()
