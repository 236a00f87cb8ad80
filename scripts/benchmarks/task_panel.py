"""`fit` with its default settings on a folder of tasks, against a fair LoRA.

python scripts/benchmarks/task_panel.py TASKS --out runs/panel --results results/panel

A task is a folder with a `train` file, and a file for each split to score. `--results` gets a file
for each task, with every item's score but none of its text. A rival that is already there, for the
same data and backbone, is not trained again.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import pandas as pd
from harness import begin
from panel_harm import harms
from panel_table import flags_as_digits, panel_tables

from prisme_hf import fit
from prisme_hf.storage import read_json, write_json
from prisme_hf.study.folder import Run
from prisme_hf.study.predictions import read_predictions

LORA = "lora-tuned"
RIVALS = ("five-shot", LORA)
_PASSED_ON = ("dtype", "max_examples", "max_new_tokens", "states_dir")


def measure(task: Path, options: argparse.Namespace) -> None:
    files = {path.name.split(".")[0]: path for path in sorted(task.iterdir())}
    train = files.pop("train")
    splits = {name: files[name] for name in sorted(files, key=lambda n: n not in ("dev", "test"))}
    out = options.out / task.name
    path = options.results / f"{task.name}.json"

    def fitted(**more: Any) -> Run:
        more |= {key: getattr(options, key) for key in _PASSED_ON}
        fit(options.model, train, out, eval_data=splits, **more)
        return Run.open(out)

    run = fitted(seeds=options.seeds)
    summary = summarise(run)
    earlier = read_json(path) if path.exists() else {}
    if all(earlier.get(key) == summary[key] for key in ("data_sha256", "backbone", "dtype")):
        rivals = {name: earlier["systems"][name] for name in RIVALS if name in earlier["systems"]}
        summary["systems"] |= rivals
    if missing := [name for name in options.rivals if name not in summary["systems"]]:
        trained = summarise(fitted(compare=missing))
        summary["systems"] |= {name: trained["systems"][name] for name in missing}
        summary["comparisons"] = trained["comparisons"]
    summary["other_text"] = harms(run, task)
    write_json(path, summary)


def summarise(run: Run) -> dict[str, Any]:
    results = read_json(run.folder / "results.json")
    frame = read_predictions(run)
    systems: dict[str, Any] = {}
    for job, record in zip(run.jobs, results["systems"], strict=True):
        own = frame[(frame["system"] == job.system) & (frame["seed"] == job.seed)]
        groups = own.groupby(["split", "router", "budget"], sort=False)
        scores = [item_scores(*key, group) for key, group in groups]
        kept = {key: run.training(job)[key] for key in ("seed", "hardware", "versions")}
        part = "all-training" if job.system == LORA else "training"
        kept["training_rows"] = len(run.inputs.examples[part])
        systems.setdefault(job.system, []).append(
            kept | {"stages": record["stages"], "scores": scores}
        )
    if (local := Path(results["backbone"]["name"])).is_dir():
        results["backbone"]["name"] = local.name  # its hash identifies it
    return {
        **{key: results[key] for key in ("data_sha256", "backbone")},
        "comparisons": [c for c in results["comparisons"] if c["router"] == "value"],
        "dtype": run.config.backbone.dtype,
        "new_wording": new_wordings(run),
        "hops": hops(run),
        "systems": systems,
    }


def item_scores(split: str, router: str, budget: int, group: pd.DataFrame) -> dict[str, Any]:
    """`correct` has a digit for each item, in the order of the split's file."""
    return {
        "split": split,
        "router": router,
        "budget": int(budget),
        "loss": group["loss"].mean(),
        "mean_actions": group["actions"].sum() / max(1, group["tokens"].sum()),
        "correct": flags_as_digits(group["correct"]),
    } | ({"actions": _as_digits(group)} if router == "value" else {})


def _as_digits(group: pd.DataFrame) -> str:
    """Each item's actions for a token, rounded."""
    return "".join(f"{n:.0f}" for n in group["actions"] / group["tokens"].clip(lower=1))


def hops(run: Run) -> dict[str, str]:
    """By split, a digit for each item, where the data has such a column. Nothing trains on it."""
    splits = {name: run.task.split(name) for name in run.task.split_names()}
    return {
        name: "".join(str(example.fields["hops"]) for example in examples)
        for name, examples in splits.items()
        if "hops" in examples[0].fields
    }


def new_wordings(run: Run) -> dict[str, str]:
    """By split, a 0 for each item that is a training prompt with other numbers, and else a 1."""

    def wording(prompt: object) -> str:
        return re.sub(r"\d+(\.\d+)?", "#", str(prompt))

    known = {wording(e.prompt) for part in run.inputs.examples.values() for e in part}
    return {
        name: flags_as_digits(wording(e.prompt) not in known for e in run.task.split(name))
        for name in run.task.split_names()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--only", nargs="+", help="Of the tasks; by default all.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="Or a LoRA.")
    parser.add_argument("--dtype", help="Of the backbone, for every system alike.")
    parser.add_argument("--max-examples", type=int, help="Of each task's training rows.")
    parser.add_argument("--max-new-tokens", type=int, help="1, where only the loss matters.")
    parser.add_argument("--seeds", type=int, default=1, help="Of PRISME; a rival has one.")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument("--out", type=Path, default=Path("runs/panel"))
    parser.add_argument("--results", type=Path, default=Path("runs/panel"))
    parser.add_argument("--states-dir", type=Path, help="Share stored states between runs.")
    options = parser.parse_args()
    begin()
    found = sorted(path.parent.name for path in options.tasks.glob("*/train.*"))
    for name in options.only or found:
        measure(options.tasks / name, options)
    print(panel_tables(options.results))


if __name__ == "__main__":
    main()
