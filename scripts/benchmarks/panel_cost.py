"""The core-seconds that a fit of `task_panel.py` took on a CPU, and LoRA's pace on the same task.

python scripts/benchmarks/panel_cost.py runs/panel/paths --results results/panel

Run it straight after the fit, and under the same load. LoRA is charged at that pace for its tokens
up to the step that it kept, wherever it was trained.
"""

import argparse
import time
from pathlib import Path
from typing import Any

from harness import begin
from panel_table import LORA, markdown, read_tasks

from prisme_hf.inference.loading import load_lm
from prisme_hf.methods.registry import SUBJECT, SYSTEMS, Job
from prisme_hf.products import quick_products
from prisme_hf.runs.environment import hardware
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json, write_json
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.loop import flushing_denormals, make_optimiser
from prisme_hf.training.lora import lora_of_rank, without_casts
from prisme_hf.training.stream import Stream, TrainingRows

STEPS = 8  # one pool of batches, from the shortest to the longest
PARTS = {
    "the backbone's states": ("states",),
    "the glance": ("B",),
    "the marks and their drills": ("drills", "discarded-marks", "marks"),
    "probe, trust, gate and controller": ("settling", "C", "D"),
}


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
    with flushing_denormals(), quick_products(), without_casts(lm):
        objective(steps[0].parts[-1]).backward()  # a warm-up
        started = time.process_time()
        for step in steps:
            optimiser.zero_grad()
            for part in step.parts:
                objective(part).backward()
            optimiser.step()
    return (time.process_time() - started) / sum(step.tokens for step in steps)


def measure(run: Run) -> dict[str, Any]:
    record = run.training(Job(SUBJECT, run.config.seeds[0]))
    if record["hardware"] != hardware():
        raise SystemExit(f"{run.folder} was trained on {record['hardware']}, and not here")
    return {
        "hardware": record["hardware"],
        "core_seconds": {name: stage["core_seconds"] for name, stage in record["stages"].items()},
        "lora_core_seconds_per_token": lora_pace(run),
    }


def table(folder: Path) -> str:
    columns = {}
    for name, task in read_tasks(folder).items():
        cost = read_json(folder / "cost" / f"{name}.json")
        spent = {
            part: sum(cost["core_seconds"].get(s, 0) for s in own) for part, own in PARTS.items()
        }
        column = columns[f"`{name}`"] = {part: f"{seconds:,.0f}" for part, seconds in spent.items()}
        for lora in task["systems"].get(LORA[0], ())[:1]:
            stage = lora["stages"]["B"]
            tokens = stage["tokens"] * stage["best"]["step"] / stage["steps"]
            rival = cost["lora_core_seconds_per_token"] * tokens
            column["LoRA"] = f"{rival:,.0f}"
            column["PRISME over LoRA"] = f"{sum(spent.values()) / rival:.2f}"
    return markdown(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fit", type=Path)
    parser.add_argument("--results", type=Path, default=Path("runs/panel"))
    options = parser.parse_args()
    begin()
    path = options.results / "cost" / f"{options.fit.name}.json"
    write_json(path, measure(Run.open(options.fit)))


if __name__ == "__main__":
    main()
