"""Builds the public tasks that the manual's tables were measured on. See docs/tasks.md.

python scripts/build_tasks.py runs/tasks --only banking paths

Each task becomes a folder with a JSON Lines file for each split. It needs only Python and git,
and for `arith` this package.
"""

import argparse
import sys
from pathlib import Path

from public_tasks.catalogue import BUILDERS
from public_tasks.sources import SourceError, Sources
from public_tasks.splits import is_test, write_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--only", nargs="+", choices=BUILDERS, metavar="TASK", help="Of %(choices)s."
    )
    parser.add_argument(
        "--sources", type=Path, default=Path("runs/sources"), help="Where the clones are kept."
    )
    parser.add_argument("--test", action="store_true", help="Write the test splits too.")
    options = parser.parse_args()
    for task in options.only or BUILDERS:
        try:
            splits = BUILDERS[task](Sources(options.sources))
        except SourceError as error:
            sys.exit(f"Cannot build {task}. {error}")
        for split, rows in splits.items():
            if options.test or not is_test(split):
                write_rows(options.out / task / f"{split}.jsonl", rows)
                print(f"{task}/{split}: {len(rows):,} rows", flush=True)


if __name__ == "__main__":
    main()
