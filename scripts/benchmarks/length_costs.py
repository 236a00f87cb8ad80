"""How a training step's time and memory grow with the length of a prompt, and of an answer.

python scripts/benchmarks/length_costs.py --results results/length-costs.json

The editor has its default sizes, on a random backbone of one layer, and every token is salient.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

from harness import begin, random_backbone, random_rows
from panel_table import markdown

from prisme_hf import PrismeForCausalLM
from prisme_hf.storage import read_json, write_json
from prisme_hf.training.editing import EditorObjective, GlanceObjective
from prisme_hf.training.loop import flushing_denormals
from prisme_hf.training.marks_losses import TokenObjective
from prisme_hf.training.peak_memory import PeakMemory
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows

VOCABULARY = 4096
REPEATS = 3
# An objective, its batch size, and two lengths of (prompt, answer).
CASES = {
    "the marks, on a prompt of 3,000 tokens over one of 300": (
        TokenObjective,
        8,
        (300, 2),
        (3000, 2),
    ),
    "the glance, on an answer of 3,000 tokens over one of 300": (
        GlanceObjective,
        1,
        (8, 300),
        (8, 3000),
    ),
}


def cost_of_a_step(
    kind: type[EditorObjective], batch_size: int, lengths: tuple[int, int], folder: Path
) -> dict[str, float]:
    lm = random_backbone(num_hidden_layers=1, vocab_size=VOCABULARY)
    model = PrismeForCausalLM.from_backbone(lm)
    rows = random_rows(batch_size, *lengths, VOCABULARY)
    recipe = Recipe(steps=1, batch_size=batch_size, micro_tokens=10**6)
    states = [StateStore(lm, rows, folder, 1, model.editor.taps)]
    objective = kind(model, Stream(TrainingRows(rows), recipe, [4], 0), states)
    (part,) = objective.draw(0).parts
    objective(part).backward()
    seconds = []
    with flushing_denormals(), PeakMemory() as memory:
        for _ in range(REPEATS):
            started = time.process_time()
            objective(part).backward()
            seconds.append(time.process_time() - started)
    return {"core_seconds": median(seconds), "mb": memory.megabytes - memory.megabytes_at_start}


def table(path: Path) -> str:
    cases = read_json(path)["cases"].items()
    return markdown(
        {
            "time": {
                n: f"{long['core_seconds'] / short['core_seconds']:.1f}"
                for n, (short, long) in cases
            },
            "memory": {n: f"{long['mb'] / short['mb']:.1f}" for n, (short, long) in cases},
            "MB of the longer": {n: f"{long['mb']:,.0f}" for n, (_, long) in cases},
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("runs/length-costs.json"))
    path = parser.parse_args().results
    begin()
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            name: [cost_of_a_step(kind, size, each, Path(folder)) for each in lengths]
            for name, (kind, size, *lengths) in CASES.items()
        }
    write_json(path, {"cases": cases})
    print(table(path))


if __name__ == "__main__":
    main()
