"""`fit` with its default settings on a folder of tasks, against a fair LoRA.

python scripts/benchmarks/task_panel.py TASKS --out runs/panel --results results/panel

A task is a folder with a `train` file, and a file for each split to score. `--results` gets a file
for each task, with every item's score but none of its text. A rival that is already there, for the
same data and backbone, is not trained again. With `--seeds 0`, only rivals are trained. Splits
whose names start with `test` are read only with `--test`, and then no others are.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from harness import begin
from panel_harm import harms
from panel_table import flags_as_digits, panel_tables

from prisme_hf import fit
from prisme_hf.config.study import StudyConfig
from prisme_hf.inference.confidence import calibration_error, error_by_chance
from prisme_hf.methods.registry import BACKBONE, SUBJECT, Job
from prisme_hf.runs.folder import Run
from prisme_hf.runs.predictions import read_predictions
from prisme_hf.runs.run import run_stages, start_run
from prisme_hf.schema import validated
from prisme_hf.storage import read_json_if_any, sha256_file, sha256_json, write_json
from prisme_hf.suite.splits import is_test
from prisme_hf.tasks.metrics import span_scores
from prisme_hf.training.probe import PROBE

LORA = "lora-tuned"
RIVALS = ("five-shot", LORA)
_OF_TASK = ("max_examples", "max_new_tokens")


def measure(task: Path, options: argparse.Namespace) -> None:
    files = files_of(task, options.test)
    digest = digest_of(files, options.max_examples)
    train = files.pop("train")
    splits = {name: files[name] for name in sorted(files, key=lambda n: n not in ("dev", "test"))}
    path = options.results / f"{task.name}.json"
    if options.seeds:
        out = options.out / task.name
        given = {key: getattr(options, key) for key in ("dtype", "seeds", "states_dir", *_OF_TASK)}
        fit(options.model, train, out, eval_data=splits, **given)
        run = Run.open(out)
        other_text = {} if options.test else harms(run, task)  # which has no test split
        store(path, digest, run, run.config.systems, other_text=other_text)
    stored = read_json_if_any(path).get("systems", ())
    if missing := [name for name in options.rivals if name not in stored]:
        spec = {"data": train, "eval_data": splits} | {k: getattr(options, k) for k in _OF_TASK}
        rivals = train_rivals(options.out / "rivals" / task.name, spec, missing, options)
        store(path, digest, rivals, missing)


def files_of(task: Path, test: bool) -> dict[str, str]:
    files = {path.name.split(".")[0]: str(path) for path in sorted(task.iterdir())}
    return {n: path for n, path in files.items() if n == "train" or is_test(n) == test}


def digest_of(files: dict[str, str], max_examples: int | None) -> str:
    """Of what every system is given, whichever of the training rows it validates on."""
    return sha256_json([{name: sha256_file(Path(files[name])) for name in files}, max_examples])


def train_rivals(
    folder: Path, task: dict[str, Any], names: list[str], options: argparse.Namespace
) -> Run:
    """In a run of their own, so that they need not wait for PRISME. Its rows are the fit's."""
    settings = {
        "name": "rivals",
        "systems": [BACKBONE, SUBJECT, *RIVALS],
        "task": task,
        "backbone": {"pretrained": options.model, "dtype": options.dtype},
        "lora_tuned": {
            "max_core_hours": options.lora_core_hours,
            "drill_steps": options.lora_drills,
            "buries": options.lora_buries,
        },
    }
    run = start_run(folder, validated(StudyConfig, settings))
    run_stages(run, systems=names)
    return run


def store(path: Path, digest: str, run: Run, names: Sequence[str], **more: Any) -> None:
    """Put these systems into the task's file. Others stay, if their data and backbone are ours."""
    backbone = run.training(run.jobs[0])["backbone"]
    if (local := Path(backbone["name"])).is_dir():
        backbone["name"] = local.name  # its hash identifies it
    summary = {"data_sha256": digest, "backbone": backbone}
    earlier = read_json_if_any(path)
    if all(earlier.get(key) == value for key, value in summary.items()):
        summary = earlier
    frame = read_predictions(run)
    systems = summary.get("systems", {}) | {
        name: [summarise(run, job, frame) for job in run.jobs if job.system == name]
        for name in names
    }
    if SUBJECT in names and len(probed := frame[frame["system"] == PROBE]):
        systems[PROBE] = [{"scores": scores_of(probed)}]
    more |= {"new_wording": new_wordings(run), "hops": digits_by_split(run, "hops", str)}
    more["bridges"] = digits_by_split(run, "kind", lambda kind: str(int(kind == "bridge")))
    write_json(path, summary | more | {"systems": systems})


def summarise(run: Run, job: Job, predictions: pd.DataFrame) -> dict[str, Any]:
    own = predictions[(predictions["system"] == job.system) & (predictions["seed"] == job.seed)]
    part = "all-training" if job.system == LORA else "training"
    return {key: run.training(job)[key] for key in ("seed", "hardware", "versions", "stages")} | {
        "dtype": run.config.backbone.dtype,
        "training_rows": len(run.inputs.examples[part]),
        "scores": scores_of(own, run.inputs.prompting.spans),
    }


def scores_of(predictions: pd.DataFrame, has_spans: bool = False) -> list[dict[str, Any]]:
    """Of one system and seed, for each split and dial."""
    groups = predictions.groupby(["split", "router", "budget"], sort=False)
    return [
        item_scores(*key, group) | (span_item_scores(group) if has_spans else {})
        for key, group in groups
    ]


def span_item_scores(group: pd.DataFrame) -> dict[str, Any]:
    """`f1` has SQuAD's for each item, in percent."""
    answers = zip(group["prediction"].fillna(""), group["answer"], group["aliases"], strict=True)
    f1 = [span_scores(said, [answer, *aliases])[1] for said, answer, aliases in answers]
    probabilities = group["probability"].astype(float).fillna(0).tolist()
    return {
        "f1": " ".join(f"{100 * each:.0f}" for each in f1),
        "calibration_error": calibration_error(probabilities, group["correct"].tolist()),
        "error_by_chance": error_by_chance(probabilities),
    }


def item_scores(split: str, router: str, budget: int, group: pd.DataFrame) -> dict[str, Any]:
    """`correct` has a digit for each item, in the order of the split's file."""
    return {
        "split": split,
        "router": router,
        "budget": int(budget),
        "loss": None if group["loss"].isna().all() else group["loss"].mean(),
        "mean_actions": group["actions"].sum() / max(1, group["tokens"].sum()),
        "correct": flags_as_digits(group["correct"]),
    } | ({"actions": _as_digits(group)} if router == "value" else {})


def _as_digits(group: pd.DataFrame) -> str:
    """Each item's actions for a token, rounded."""
    return "".join(f"{n:.0f}" for n in group["actions"] / group["tokens"].clip(lower=1))


def digits_by_split(run: Run, column: str, digit: Callable[[Any], str]) -> dict[str, str]:
    """One for each item, where the data has such a column. Nothing trains on it."""
    splits = {name: run.task.split(name) for name in run.task.split_names()}
    return {
        name: "".join(digit(example.fields[column]) for example in examples)
        for name, examples in splits.items()
        if column in examples[0].fields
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
    parser.add_argument("--test", action="store_true", help="Score the test splits, to publish.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="Or a LoRA.")
    parser.add_argument("--dtype", help="Of the backbone, for every system alike.")
    parser.add_argument("--max-examples", type=int, help="Of each task's training rows.")
    parser.add_argument("--max-new-tokens", type=int, help="1, where only the loss matters.")
    parser.add_argument("--seeds", type=int, default=1, help="Of PRISME; a rival has one.")
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument("--lora-core-hours", type=float, default=5, help="For each task.")
    parser.add_argument("--lora-drills", type=int, default=0, help="Steps that it has first.")
    parser.add_argument("--lora-buries", action="store_true", help="Half of its rows, in prose.")
    parser.add_argument("--out", type=Path, default=Path("runs/panel"))
    parser.add_argument("--results", type=Path, default=Path("runs/panel"))
    parser.add_argument("--states-dir", type=Path, help="Share stored states between runs.")
    options = parser.parse_args()
    begin()
    found = sorted(path.parent.name for path in options.tasks.glob("*/train.*"))
    for name in options.only or found:
        measure(options.tasks / name, options)
    if options.seeds:
        print(panel_tables(options.results))


if __name__ == "__main__":
    main()
