"""Measures every figure in docs/performance.md. `manual.py` then rewrites its tables.

    python scripts/benchmarks/performance.py
    python scripts/benchmarks/performance.py --only decoding prompts

All but `soak` and `sharding` need a quiet machine. Each measure is a file in `measures/`.
"""

import argparse
import time
from importlib import import_module
from pathlib import Path

import torch
from harness import begin
from measures import NAMES, ON_A_CPU, ON_A_GPU, Options
from measures.tables import table_of

from prisme_hf.runs.environment import environment
from prisme_hf.storage import write_json

RESULTS = Path(__file__).parents[2] / "results/performance"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    here = ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    parser.add_argument("--only", nargs="+", choices=NAMES, default=here, metavar="NAME")
    parser.add_argument("--tiny", action="store_true", help="try the code, and keep no figure")
    given = parser.parse_args()
    if not given.tiny and (others := [name for name in given.only if name not in here]):
        parser.error(f"`{others[0]}` is not for this device, which measures: {', '.join(here)}")
    begin()
    for name in given.only:
        started = time.monotonic()
        figures = import_module(f"measures.{name}").measure(Options(given.tiny))
        result = environment() | {"threads": torch.get_num_threads(), "figures": figures}
        print(f"\n{name}, in {time.monotonic() - started:.0f} s\n{table_of(figures)}")
        if not given.tiny:
            write_json(RESULTS / f"{name}.json", result)


if __name__ == "__main__":
    main()
