"""Users' files and folders as records, however they were saved."""

import io
import logging
import lzma
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import fsspec
import pyarrow
import pyarrow.parquet

from ..errors import PrismeError, unknown
from .json_files import read_json_records
from .records import HeaderTest, Record, arrow_records, within_limit
from .splits import Purpose, listed, names_for
from .tables import read_table
from .text import decode
from .workbooks import read_workbook

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**31  # once decompressed
JSON_KINDS = (".jsonl", ".ndjson", ".json")
TABLE_KINDS = (".csv", ".tsv", ".txt")
WORKBOOK_KINDS = (".xlsx", ".xls", ".ods")
KINDS = (*JSON_KINDS, *TABLE_KINDS, ".parquet", *WORKBOOK_KINDS)
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}


def kind_of(path: Path) -> str:
    """A file's extension, under any compression."""
    is_compressed = path.suffix.lower() in COMPRESSIONS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def read_path(
    path: Path, is_header: HeaderTest, encoding: str | None = None, purpose: Purpose = "training"
) -> list[Record]:
    """The records of a file or a folder. `is_header` tells a table's header from a title."""
    files = _shards(path, purpose) if path.is_dir() else [path]
    records = (_read_file(file, is_header, encoding, purpose) for file in files)
    return within_limit(path, chain.from_iterable(records))


def _shards(folder: Path, purpose: Purpose) -> list[Path]:
    """Hidden files are passed over, and so is the `~$` file that Excel keeps beside an open one."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    visible = [path for path in paths if not any(p.startswith((".", "~$")) for p in path.parts)]
    names = [path.as_posix() for path in visible if kind_of(path) in KINDS]
    if not names:
        raise PrismeError(f"{folder} holds no file of these kinds: {', '.join(KINDS)}")
    if others := [path.as_posix() for path in visible if kind_of(path) not in KINDS]:
        logger.warning(f"not read in {folder}: {listed(others)}")
    return [folder / name for name in names_for(purpose, names, folder)]


def _read_file(
    path: Path, is_header: HeaderTest, encoding: str | None, purpose: Purpose
) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise unknown(f"kind of file {path}:", kind, KINDS)
    raw = _read_bytes(path)
    if kind == ".parquet":
        return _read_parquet(path, raw)
    if kind in WORKBOOK_KINDS:
        return read_workbook(path, raw, is_header, purpose)
    text = decode(raw, path, encoding)
    if kind in JSON_KINDS:
        return read_json_records(path, text, is_header, purpose)
    return read_table(path, text, is_header)


def _read_bytes(path: Path) -> bytes:
    too_large = PrismeError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    decompress = fsspec.compression.compr[COMPRESSIONS.get(path.suffix.lower())]
    raw = io.BytesIO()
    try:
        with path.open("rb") as stored, decompress(stored, mode="rb") as handle:
            # In pieces, because one read up to the limit would reserve that much memory.
            while raw.tell() <= MAX_FILE_BYTES and (piece := handle.read(1 << 24)):
                raw.write(piece)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise PrismeError(f"{path} cannot be read: {error}") from None
    if raw.tell() > MAX_FILE_BYTES:
        raise too_large
    return raw.getvalue()


def _read_parquet(path: Path, raw: bytes) -> Iterator[Record]:
    try:
        return arrow_records(path, pyarrow.parquet.ParquetFile(io.BytesIO(raw)).read())
    except pyarrow.ArrowException as error:
        raise PrismeError(f"{path} is not a readable Parquet file: {error}") from None
