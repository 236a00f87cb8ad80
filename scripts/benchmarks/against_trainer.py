"""Stage A's loop against transformers' Trainer: the same model, batches, optimiser and clipping.

python scripts/benchmarks/against_trainer.py [PRESET BATCH LENGTH STEPS]
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from harness import begin, random_backbone
from transformers import PrinterCallback, Trainer, TrainingArguments

from prisme_hf.data.rows import TokenRows
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import TrainingJob, make_optimiser, train
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.stream import Stream, TrainingRows

ROUNDS = 3


def tokens_per_second(ours: bool, preset: str, batch: int, length: int, steps: int) -> float:
    """From one step's forward pass to the next, so that neither set-up nor saving counts."""
    lm, recipe, times = (
        random_backbone(preset),
        Recipe(steps=steps, batch_size=batch, checkpoint_seconds=1e9),
        [],
    )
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


if __name__ == "__main__":
    begin()
    preset, *sizes = sys.argv[1:] or ("quick", 8, 128, 80)
    rounds = [
        [tokens_per_second(ours, preset, *map(int, sizes)) for ours in (True, False)]
        for _ in range(ROUNDS)
    ]
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratios = ", ".join(f"{a / b:.3f}" for a, b in rounds)
    print(f"ours {ours:,.0f} tokens/s, Trainer {theirs:,.0f}; ratio in each round: {ratios}")
