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
from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from prisme_hf.config.loading import CONFIG, load_config
from prisme_hf.errors import PrismeError
from prisme_hf.runs.folder import TRAINING, Run
from prisme_hf.runs.lock import REMEMBERED
from prisme_hf.runs.predictions import ITEMS
from prisme_hf.storage import replacing, write_text

ROUNDED = pa.decimal128(9, 4)  # a loss's further digits would be most of the archive
TABLE = "predictions.parquet"  # in a split's folder
FILE = "file"  # its column that names the run's file from which a line came
REPORT = ("results.json", "tables.md")


def keep(run: Run, folder: Path) -> None:
    by_split = defaultdict(list)
    for path in sorted(_finished_files(run)):
        kept = folder / path.relative_to(run.folder)
        if path.name == ITEMS:
            with replacing(kept.with_suffix(".jsonl.xz")) as scratch:
                scratch.write_bytes(lzma.compress(path.read_bytes()))
        elif path.suffix == ".jsonl":
            by_split[kept.parent].append(path)
        else:
            _copy(path, kept)
    for split, paths in by_split.items():
        pack({path.name: path.read_bytes() for path in paths}, split / TABLE)


def restore(run: Run, folder: Path) -> None:
    if load_config(folder).decisive() != run.config.decisive():
        raise PrismeError(f"{folder} holds the scores of another config than {run.folder}'s")
    if not run.has_data() or any(map(run.training, run.jobs)):
        raise PrismeError(f"{run.folder} must have had `--stage data`, and no other stage")
    for kept in [path for path in folder.rglob("*") if path.is_file()]:
        path = run.folder / kept.relative_to(folder)
        if kept.name == TABLE:
            for name, table in unpack(kept).items():
                lines = (json.dumps(row, default=float) + "\n" for row in table.to_pylist())
                write_text(path.with_name(name), "".join(lines))
        elif kept.suffix == ".xz":
            with replacing(path.with_suffix("")) as scratch:
                scratch.write_bytes(lzma.decompress(kept.read_bytes()))
        else:
            _copy(kept, path)


def pack(files: dict[str, bytes], path: Path) -> None:
    """Put files of predictions into a split's table, beside any others that it holds."""
    tables = unpack(path) if path.exists() else {}
    tables |= {name: _as_table(lines) for name, lines in files.items()}
    named = [t.append_column(FILE, pa.repeat(name, len(t))) for name, t in sorted(tables.items())]
    whole = pa.concat_tables(named, promote_options="default")
    numbers = [field.name for field in whole.schema if field.type == ROUNDED]
    with replacing(path) as scratch:
        # As whole numbers, byte by byte and in one page, they take a third of xz's room.
        pq.write_table(
            whole.combine_chunks(),
            scratch,
            compression="zstd",
            compression_level=19,
            use_dictionary=[name for name in whole.column_names if name not in numbers],
            use_byte_stream_split=numbers,
            store_decimal_as_integer=True,
            data_page_size=2**24,
            max_rows_per_page=len(whole),
        )


def unpack(path: Path) -> dict[str, pa.Table]:
    whole = pq.read_table(path)
    names = whole[FILE].unique().to_pylist()
    return {name: whole.filter(pc.field(FILE) == name).drop_columns(FILE) for name in names}


def _as_table(lines: bytes) -> pa.Table:
    table = pa.Table.from_pylist([json.loads(line) for line in lines.splitlines()])
    fields = [f.with_type(ROUNDED) if f.type == pa.float64() else f for f in table.schema]
    return table.cast(pa.schema(fields))


def _finished_files(run: Run) -> set[Path]:
    is_test = (run.folder / REMEMBERED).exists()
    shared = [run.folder / name for name in (CONFIG, REMEMBERED, *REPORT)]
    # Another processor may sample other text, and every seed's gate should learn on the same.
    files = {path for path in (*shared, run.written) if path.exists()}
    for job in run.jobs:
        scores = run.scores(job, is_test).values()
        items = [path.with_name(ITEMS) for path in scores if path.suffix == ".jsonl"]
        own = [run.model(job) / TRAINING, *scores, *items]
        if all(path.exists() for path in own):
            files.update(own)
            files.update(filter(Path.exists, [run.latency(job.seed)]))
    return files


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
