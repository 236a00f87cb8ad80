"""Examples from a file, a folder, a Hub dataset, the suite, or rows in memory."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import datasets

from ..data.columns import Columns
from ..data.examples import Example
from ..data.files import KINDS, kind_of, read_path
from ..data.records import Record, arrow_records, make_record, within_limit
from ..errors import PrismeError
from .suite.builder import load_suite

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def read_examples(source: Source, columns: Columns | None = None) -> list[Example]:
    """Read a path, `suite[:SPLIT]`, a Hub dataset `OWNER/NAME[:CONFIG[:SPLIT]]`, or rows."""
    columns = columns or Columns()
    return columns.to_examples(read_records(source, columns))


def read_records(source: Source, columns: Columns) -> list[Record]:
    if records := _records_of(source, columns):
        return records
    raise PrismeError(f"{source if isinstance(source, str | Path) else 'the data'} has no examples")


def source_name(source: Source) -> str:
    """What a config records: a name that works from any folder, or `rows` for rows in memory."""
    if not isinstance(source, str | os.PathLike):
        return "rows"
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else os.fspath(source)


def _records_of(source: Source, columns: Columns) -> list[Record]:
    if not isinstance(source, str | os.PathLike):
        return _in_memory("the data", source)
    name = os.fspath(source)
    path = Path(name).expanduser()
    repo, _, rest = name.partition(":")
    if repo == "suite" and not path.is_file():
        return _in_memory(name, load_suite(rest or "train"))
    if path.is_file() or (path.is_dir() and not _is_dataset_repository(path)):
        return read_path(path, lambda keys: bool(columns.layouts(keys)), columns.encoding)
    if not Path(repo).is_dir() and (kind_of(path) in KINDS or repo.count("/") != 1):
        raise PrismeError(f"no such file: {name} (a Hub dataset is named OWNER/NAME)")
    config, _, split = rest.partition(":")
    return _in_memory(name, datasets.load_dataset(repo, config or None, split=split or "train"))


def _is_dataset_repository(folder: Path) -> bool:
    """Whether a card says which files make up which config and split."""
    card = folder / "README.md"
    return card.exists() and b"\nconfigs:" in card.read_bytes()


def _in_memory(name: str, rows: Iterable[Mapping[str, Any]]) -> list[Record]:
    if isinstance(rows, datasets.Dataset):
        return list(arrow_records(name, rows.with_format("arrow")[:]))
    records = (make_record(f"{name}, row {n}", row.items()) for n, row in enumerate(rows, 1))
    return within_limit(name, records)
