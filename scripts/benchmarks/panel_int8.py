"""What the int8 step costs in exact match, for fits that were trained without it.

python scripts/benchmarks/panel_int8.py runs/panel/*

Each fit's first seed answers its first split at budget 4, on a float32 backbone: as usual, and then
on the int8 fast path.
"""

import argparse
from pathlib import Path

from harness import begin
from panel_table import digits_as_flags, flags_as_digits, markdown

from prisme_hf.evaluation.generation import predict
from prisme_hf.evaluation.statistics import paired_bootstrap
from prisme_hf.inference.loading import load_system
from prisme_hf.inference.system import Dial
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json, write_json

DIAL = Dial("uniform", 4)


def measure(fit: Path, items: int | None) -> dict[str, str]:
    """For each path, a digit for each item."""
    task = Run.open(fit).task
    examples = task.split(task.split_names()[0])[:items]
    system = load_system(fit, "float32")
    correct = {"float32": [each.correct for each in predict(system, examples, [DIAL])[DIAL]]}
    if (fast := system.on_fast_path(int8=True)) is system:
        raise SystemExit("there is no fast path to score")
    correct["int8 steps"] = [each.correct for each in predict(fast, examples, [DIAL])[DIAL]]
    return {path: flags_as_digits(flags) for path, flags in correct.items()}


def table(path: Path) -> str:
    columns = {}
    for name, digits in sorted(read_json(path)["tasks"].items()):
        flags = {path: digits_as_flags(each) for path, each in digits.items()}
        change = paired_bootstrap(flags["int8 steps"], flags["float32"])
        scores = {path: f"{100 * each.mean():.1f}" for path, each in flags.items()}
        columns[f"`{name}`"] = scores | {"change": change.format(100)}
    return markdown(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=Path, nargs="*")
    parser.add_argument("--results", type=Path, default=Path("runs/int8.json"))
    parser.add_argument("--items", type=int, help="score only the first so many")
    options = parser.parse_args()
    begin()
    tasks = read_json(options.results)["tasks"] if options.results.exists() else {}
    for fit in options.fits:
        tasks[fit.name] = measure(fit, options.items)
        write_json(options.results, {"tasks": tasks})
    print(table(options.results))


if __name__ == "__main__":
    main()
