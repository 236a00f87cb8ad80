"""What the int8 step costs in exact match, for fits that were trained without it.

python scripts/benchmarks/panel_int8.py runs/panel/*

Each fit's first seed answers its first split at budget 4, on a float32 backbone: as usual, and then
one prompt at a time on the int8 fast path.
"""

import argparse
from pathlib import Path

from harness import begin
from panel_table import digits_as_flags, flags_as_digits, markdown

from prisme_hf.model.compiling import Compiled
from prisme_hf.scoring.generation import predict
from prisme_hf.scoring.loading import load_system
from prisme_hf.scoring.statistics import paired_bootstrap
from prisme_hf.scoring.system import Dial
from prisme_hf.storage import read_json, write_json
from prisme_hf.study.folder import Run
from prisme_hf.tasks.metrics import is_match
from prisme_hf.tools.answer import answer

DIAL = Dial("uniform", 4)


def measure(fit: Path) -> dict[str, str]:
    """For each path, a digit for each item."""
    task = Run.open(fit).task
    examples = task.split(task.split_names()[0])
    system = load_system(fit, "float32")
    correct = {"float32": [each.correct for each in predict(system, examples, [DIAL])[DIAL]]}
    system = system.on_fast_path(int8=True)
    finals = [system.prompting.final_answer(answer(system, e.prompt, DIAL).text) for e in examples]
    if Compiled.failure:
        raise SystemExit(f"the int8 step did not run: {Compiled.failure}")
    correct["int8 steps"] = [
        is_match(final, system.prompting.reference(example, final))
        for example, final in zip(examples, finals, strict=True)
    ]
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
    options = parser.parse_args()
    begin()
    tasks = read_json(options.results)["tasks"] if options.results.exists() else {}
    for fit in options.fits:
        tasks[fit.name] = measure(fit)
        write_json(options.results, {"tasks": tasks})
    print(table(options.results))


if __name__ == "__main__":
    main()
