"""Carries a study from one machine to the next by its scores, which are small enough for git.

python scripts/keep_scores.py keep RUN FOLDER
python scripts/keep_scores.py restore RUN FOLDER

`keep` copies the record and the predictions of each system that is wholly scored, and no weights.
`restore` puts them into a run whose `data` stage is done, which then trains only what is missing.
"""

import argparse
import json
import lzma
import shutil
from pathlib import Path

from prisme_hf.config.loading import CONFIG, load_config
from prisme_hf.errors import PrismeError
from prisme_hf.storage import replacing
from prisme_hf.study.folder import TRAINING, Run
from prisme_hf.study.lock import REMEMBERED
from prisme_hf.study.predictions import ITEMS

DECIMALS = 4  # of a loss, whose further digits would be most of the archive
REPORT = ("results.json", "tables.md")


def keep(run: Run, folder: Path) -> None:
    for path in _finished_files(run):
        kept = folder / path.relative_to(run.folder)
        if path.suffix != ".jsonl":
            _copy(path, kept)
            continue
        with replacing(kept.with_suffix(".jsonl.xz")) as scratch:
            lines = map(_rounded, path.read_bytes().splitlines())
            scratch.write_bytes(lzma.compress("".join(lines).encode()))


def restore(run: Run, folder: Path) -> None:
    if load_config(folder).decisive() != run.config.decisive():
        raise PrismeError(f"{folder} holds the scores of another config than {run.folder}'s")
    if not run.has_data() or any(map(run.training, run.jobs)):
        raise PrismeError(f"{run.folder} must have had `--stage data`, and no other stage")
    for kept in [path for path in folder.rglob("*") if path.is_file()]:
        path = run.folder / str(kept.relative_to(folder)).removesuffix(".xz")
        if kept.suffix != ".xz":
            _copy(kept, path)
            continue
        with replacing(path) as scratch:
            scratch.write_bytes(lzma.decompress(kept.read_bytes()))


def _finished_files(run: Run) -> set[Path]:
    is_test = (run.folder / REMEMBERED).exists()
    shared = [run.folder / name for name in (CONFIG, REMEMBERED, *REPORT)]
    # Another processor may sample other text, and every seed's gate should learn on the same.
    files = {path for path in (*shared, run.latency, run.written) if path.exists()}
    for job in run.jobs:
        scores = run.scores(job, is_test).values()
        items = [path.with_name(ITEMS) for path in scores if path.suffix == ".jsonl"]
        own = [run.model(job) / TRAINING, *scores, *items]
        if all(path.exists() for path in own):
            files.update(own)
    return files


def _rounded(line: bytes) -> str:
    row = json.loads(line, parse_float=lambda digits: round(float(digits), DECIMALS))
    return json.dumps(row) + "\n"


def _copy(source: Path, target: Path) -> None:
    with replacing(target) as scratch:
        shutil.copyfile(source, scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("keep", "restore"))
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    try:
        action = keep if arguments.action == "keep" else restore
        action(Run.open(arguments.run), arguments.folder)
    except PrismeError as error:
        raise SystemExit(str(error)) from None
