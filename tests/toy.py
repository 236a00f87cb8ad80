"""A small training job, which tests run in this process or in ones that they can kill.

python toy.py FOLDER: trains an editor, and writes its weights and predictions there.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from support import EDITOR, copy_task, small_tokenizer, tiny_lm

from prisme_hf import PrismeForCausalLM
from prisme_hf.data.prompting import Prompting
from prisme_hf.evaluation.generation import predict
from prisme_hf.inference.system import Dial, System
from prisme_hf.ranks import on_first_rank, world
from prisme_hf.tasks.sources import read_examples
from prisme_hf.training import checkpoint
from prisme_hf.training.loop import TrainingContext, train
from prisme_hf.training.marks_losses import TokenObjective
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

RECIPE = Recipe(
    steps=8,
    batch_size=7,
    micro_tokens=48,
    checkpoint_seconds=0,
    learning_rate=0.003,
    feature_dropout=0.2,
    average_steps=4,
)


class Toy:
    def __init__(self, folder, recipe=RECIPE, cap_gb=1, lm=None, kind=TokenObjective):
        self.folder, self.recipe, tokenizer = folder, recipe, small_tokenizer()
        lm = lm or tiny_lm(vocab_size=len(tokenizer))
        torch.manual_seed(0)
        model = PrismeForCausalLM.from_backbone(lm, **EDITOR)
        self.system = System(model, tokenizer, Prompting(False, (0,), 2))
        self.examples = read_examples(copy_task(45))
        rows = self.system.prompting.encode(tokenizer, self.examples)
        states = [StateStore(lm, rows, folder / "states", cap_gb, model.editor.taps)]
        stream = Stream(TrainingRows(rows), recipe, [1, 2], 1)
        self.objective = kind(model, stream, states)

    def at_step(self, when, action):
        """Do something just before the loop draws a step."""
        draw = self.objective.draw
        self.objective.draw = lambda step: (step == when and action(), draw(step))[1]
        return self

    def train(self, **place):
        self.record = train(
            self.objective, self.recipe, TrainingContext(self.folder, "toy", **place)
        )
        return self.system.model.editor.state_dict()


def kill_mid_write():
    def write_half(tensors, path, metadata):
        save_file(tensors, path, metadata)
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    checkpoint.save_file = write_half


def main(folder):
    from prisme_hf.evaluation import generation

    rank, fault = world().process_index, os.environ.get("FAULT")
    toy = Toy(folder)
    if fault == "mid-write":
        toy.at_step(4, kill_mid_write)
    if fault == "second-rank" and rank == 1:
        toy.at_step(4, lambda: os.kill(os.getpid(), signal.SIGKILL))
    weights = toy.train()
    generation.batch_tokens = lambda _: 30  # three batches, for two ranks
    (predictions,) = predict(toy.system, toy.examples, [Dial("uniform", 2)]).values()
    result = toy.record | {"predictions": [(p.id, p.text) for p in predictions]}
    on_first_rank(lambda: save_file(weights, folder / "final.safetensors"))
    on_first_rank(lambda: (folder / "result.json").write_text(json.dumps(result)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
