"""Users' files and folders as records, however they were saved."""

import io
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fsspec
import pyarrow
import pyarrow.parquet

from ..errors import PrismeError, unknown
from ..terminal import say
from .records import JSON, HeaderTest, Record, arrow_records, column_key, make_record, within_limit
from .tables import read_table
from .text import decode
from .workbooks import read_workbook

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


def read_path(path: Path, is_header: HeaderTest, encoding: str | None = None) -> list[Record]:
    """Every record of a file or a folder. `is_header` tells a table's header from a title."""
    files = _shards(path) if path.is_dir() else [path]
    records = (_read_file(file, is_header, encoding) for file in files)
    return within_limit(path, chain.from_iterable(records))


def _shards(folder: Path) -> list[Path]:
    """All the data files of a folder; or its training files, if it holds other splits too."""
    files = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(folder).parts)
    ]

    def named(words: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        return [f for f in files if kind_of(f) in KINDS and word.search(str(f.relative_to(folder)))]

    other_splits = named("test|testing|dev|val|valid|validation|eval|evaluation")
    training = [file for file in named("train|training") if file not in other_splits]
    shards = training if training and other_splits else [f for f in files if kind_of(f) in KINDS]
    if not shards:
        raise PrismeError(f"{folder} holds no file of these kinds: {', '.join(KINDS)}")
    if left := [str(file.relative_to(folder)) for file in files if file not in shards]:
        say(f"not read in {folder}: {', '.join(left)}")
    return shards


def _read_file(path: Path, is_header: HeaderTest, encoding: str | None) -> Iterator[Record]:
    kind = kind_of(path)
    if kind not in KINDS:
        raise unknown(f"kind of file {path}:", kind, KINDS)
    raw = _read_bytes(path)
    if kind == ".parquet":
        return _read_parquet(path, raw)
    if kind in WORKBOOK_KINDS:
        return read_workbook(path, raw, is_header)
    text = decode(raw, path, encoding)
    return (
        _read_json(path, text, is_header)
        if kind in JSON_KINDS
        else read_table(path, text, is_header)
    )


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


def _read_json(path: Path, text: str, is_header: HeaderTest) -> Iterator[Record]:
    """A list of objects, objects one after another, or one object that wraps such a list."""
    values = _json_values(path, text)
    opening = list(islice(values, 2))
    wrapper = opening[0][1] if len(opening) == 1 else None
    if isinstance(wrapper, dict) and not is_header(list(map(column_key, wrapper))):
        lists = [key for key, value in wrapper.items() if isinstance(value, list)]
        if len(lists) > 1:
            raise PrismeError(f"{path} holds several lists ({', '.join(lists)}); keep one")
        opening = [(1, wrapper[lists[0]])] if lists else opening
    for line, value in chain(opening, values):
        listed = isinstance(value, list)
        for number, entry in enumerate(value if listed else [value], 1):
            where = f"{path}, entry {number}" if listed else f"{path}, line {line}"
            if not isinstance(entry, dict):
                raise PrismeError(f"{where}: expected an object with named fields")
            yield make_record(where, entry.items())


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value, with its line."""
    token = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their marks
    line = 1
    start = end = 0
    while found := token.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, an object cut short is noticed only on the line after it.
            at = line if text[start] == "{" and error.colno == 1 else error.lineno
            raise PrismeError(f"{path}, line {at}: invalid JSON ({error.msg})") from None
        except RecursionError:
            raise PrismeError(f"{path}, line {line}: the JSON is nested too deeply") from None
        except ValueError:
            raise PrismeError(f"{path}, line {line}: a number has thousands of digits") from None
        yield line, value
