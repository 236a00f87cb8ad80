"""What a default `prisme fit` costs, as the system measures its process, and what it scores.

python scripts/benchmarks/fit_cost.py TASKS --results results/fit-cost

A task is a folder with a `train` file, and a file for each split to score. To compare with another
release, run again with `--source`, the `src` folder of its checkout, and a `--name` for it.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from panel_table import DEFAULT, markdown, read_tasks

from prisme_hf.storage import read_json, read_json_if_any, write_json


def run_measured(command: list[str], source: Path) -> dict[str, float]:
    """On one thread. Memory is the process's own, without mapped files."""
    environment = os.environ | {"PYTHONPATH": str(source.resolve()), "OMP_NUM_THREADS": "1"}
    started = time.monotonic()
    process = psutil.Popen(command, env=environment)
    peak = 0
    core_seconds = 0.0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            core_seconds = sum(process.cpu_times()[:4])  # its own and its children's
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "seconds": time.monotonic() - started,
        "core_seconds": core_seconds,
        "peak_memory_mb": peak / 1e6,
    }


def measure(task: Path, out: Path, options: argparse.Namespace) -> dict[str, Any]:
    files = {path.name.split(".")[0]: str(path) for path in sorted(task.iterdir())}
    command = [sys.executable, "-m", "prisme_hf", "fit", "--model", options.model]
    command += ["--data", files.pop("train"), "--out", str(out)]
    for name in sorted(files, key=lambda name: name not in ("dev", "test")):
        command += ["--eval-data", files[name]]
    if options.states_dir:
        command += ["--states-dir", str(options.states_dir)]
    whole = run_measured(command, options.source)
    record = read_json(out / "training.json")
    kept = ("system", "router", "budget", "split", "items", "exact_match", "mean_actions")
    return whole | {
        "model": options.model,
        "hardware": record["hardware"],
        "stages": {name: stage["core_seconds"] for name, stage in record["stages"].items()},
        "scores": [
            {key: row[key] for key in kept} for row in read_json(out / "results.json")["rows"]
        ],
    }


def table(results: Path) -> str:
    return markdown(
        {
            f"`{name}`" if source == "now" else f"`{name}`, {source}": _cells(run)
            for name, task in read_tasks(results).items()
            for source, run in task.items()
            if source != "format"
        }
    )


def _cells(run: dict[str, Any]) -> dict[str, str]:
    training = sum(seconds for stage, seconds in run["stages"].items() if stage != "states")
    (exact_match,) = (
        100 * row["exact_match"]
        for row in run["scores"]
        if (row["system"], row["router"], row["budget"]) == DEFAULT and row["split"] != "deeper"
    )
    return {
        "core-seconds in all": f"{run['core_seconds']:,.0f}",
        "of training, without the backbone's states": f"{training:,.0f}",
        "peak memory, GB": f"{run['peak_memory_mb'] / 1e3:.1f}",
        "exact match": f"{exact_match:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--only", nargs="+", help="Of the tasks; by default all.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[2] / "src")
    parser.add_argument("--name", default="now", help="Of the source, in the results.")
    parser.add_argument("--out", type=Path, default=Path("runs/fit-cost"))
    parser.add_argument("--results", type=Path, default=Path("runs/fit-cost"))
    parser.add_argument("--states-dir", type=Path, help="Share stored states between runs.")
    options = parser.parse_args()
    found = sorted(path.parent.name for path in options.tasks.glob("*/train.*"))
    for name in options.only or found:
        figures = measure(options.tasks / name, options.out / options.name / name, options)
        path = options.results / f"{name}.json"
        write_json(path, read_json_if_any(path) | {options.name: figures})
    print(table(options.results))


if __name__ == "__main__":
    main()
