"""What a default `prisme fit` costs, as the system measures its process, and what it scores.

python scripts/benchmarks/fit_cost.py TASKS --results results/fit-cost

A task is a folder with a `train` file, and a file for each split to score. To compare with another
release, run again with `--source`, the `src` folder of its checkout, and `--name 95fcf9b`. States
that are already in the cache are charged for but take no time, so start with an empty one.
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

NOW = "now"
EARLIER = "95fcf9b"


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
    if options.max_examples:
        command += ["--max-examples", str(options.max_examples)]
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
    """A row for each task. The figures of an earlier release are in brackets."""
    columns: dict[str, dict[str, str]] = {}
    for name, runs in read_tasks(results).items():
        if NOW in runs:
            for title, cell in _cells(runs).items():
                columns.setdefault(title, {})[f"`{name}`"] = cell
    return markdown(columns)


def _cells(runs: dict[str, Any]) -> dict[str, str]:
    now = _figures(runs[NOW])
    earlier = _figures(runs[EARLIER]) if EARLIER in runs else None
    cells = {}
    for name in ("training", "with start-up and scoring"):
        share = f" ({now[name] / earlier[name]:.2f})" if earlier else ""
        cells[name] = f"{now[name]:,.0f}{share}"
    for name in ("peak GB", "exact match", "at the best budget"):
        cells[name] = f"{now[name]:.1f}" + (f" ({earlier[name]:.1f})" if earlier else "")
    return cells


def _figures(run: dict[str, Any]) -> dict[str, float]:
    """Times are core-seconds, without the backbone's states."""
    states = run["stages"]["states"]
    scores = {
        (row["system"], row["router"], row["budget"]): 100 * row["exact_match"]
        for row in run["scores"]
        if row["split"] in ("held_out", "dev")
    }
    return {
        "training": sum(run["stages"].values()) - states,
        "with start-up and scoring": run["core_seconds"] - states,
        "peak GB": run["peak_memory_mb"] / 1e3,
        "exact match": scores[DEFAULT],
        "at the best budget": max(scores[dial] for dial in scores if dial[1] == "uniform"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--only", nargs="+", help="Of the tasks; by default all.")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[2] / "src")
    parser.add_argument("--name", default=NOW, help="Of the source, in the results.")
    parser.add_argument("--out", type=Path, default=Path("runs/fit-cost"))
    parser.add_argument("--results", type=Path, default=Path("runs/fit-cost"))
    parser.add_argument("--max-examples", type=int, help="Of each task's training rows.")
    options = parser.parse_args()
    found = sorted(path.parent.name for path in options.tasks.glob("*/train.*"))
    for name in options.only or found:
        figures = measure(options.tasks / name, options.out / options.name / name, options)
        path = options.results / f"{name}.json"
        write_json(path, read_json_if_any(path) | {options.name: figures})
    print(table(options.results))


if __name__ == "__main__":
    main()
