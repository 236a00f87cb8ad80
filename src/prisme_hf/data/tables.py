"""Users' files as records of text, however they were saved."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from ..errors import PrismeError, unknown

MAX_FILE_BYTES = 2**31
MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"

_MARKS = (  # UTF-32 first: its little-endian mark starts like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Numbers stay as written: 1.50 is not 1.5.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)

HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    fields: dict[str, Any]  # keyed by `column_key`


def column_key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def make_record(where: str, pairs: Sequence[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = column_key(name)
        if key and key in fields:
            raise PrismeError(f"{where}: two columns are named {name.strip()!r}; rename one")
        fields[key] = value
    return Record(where, fields)


def read_records(path: Path, is_header: HeaderTest) -> list[Record]:
    """Every record of a file. `is_header` tells a table's header from a title above it."""
    kind = path.suffix.lower()
    kinds = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
    if kind not in kinds:
        raise unknown(f"kind of file {path}:", kind, kinds)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise PrismeError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    if kind == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if kind in (".csv", ".tsv", ".txt"):
        return _read_table(path, text, is_header)
    return list(_read_json(path, text))


def read_text(path: Path) -> str:
    """A text file in UTF-8, UTF-16, UTF-32 or Windows-1252, with its line ends made `\\n`."""
    raw = path.read_bytes()
    try:
        text = raw.decode(_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PrismeError(
            f"{path}, line {line}: not valid {error.encoding} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PrismeError(f"{path}, line {line}: a NUL byte; this is not a text file")
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def stream_lines(path: Path) -> Iterator[str]:
    """The lines of a file too large to hold; its encoding is judged from its first megabyte."""
    with path.open("rb") as handle:
        encoding = _encoding(handle.read(1 << 20) + handle.readline())
    with path.open(encoding=encoding) as lines:
        try:
            yield from lines
        except UnicodeError as error:
            raise PrismeError(f"{path}: not valid text ({error}); save it as UTF-8") from None


def _encoding(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    head = raw[:4096]
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[start::2].count(0) > len(head) / 4:
            return encoding
    try:
        raw.decode()
    except UnicodeDecodeError:
        # A file that is partly UTF-8 is damaged: read as Windows-1252 it would be silently garbled.
        if not _UTF8_CHARACTER.search(raw):
            return "cp1252"
    return "utf-8"


def _read_parquet(path: Path) -> list[Record]:
    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise PrismeError(f"{path} is not a readable Parquet file: {error}") from None
    return [make_record(f"{path}, row {n}", list(row.items())) for n, row in enumerate(rows, 1)]


def _read_json(path: Path, text: str) -> Iterator[Record]:
    """A list of objects, objects one after another, or one object that wraps such a list."""
    values = list(_json_values(path, text))
    if len(values) == 1 and isinstance(wrapper := values[0][1], dict):
        lists = [key for key, value in wrapper.items() if isinstance(value, list)]
        if len(lists) == 1 and column_key(lists[0]) != "messages":
            values = [(values[0][0], wrapper[lists[0]])]
        elif len(lists) > 1:
            raise PrismeError(f"{path} holds several lists ({', '.join(lists)}); keep one")
    for line, value in values:
        listed = isinstance(value, list)
        for number, entry in enumerate(value if listed else [value], 1):
            where = f"{path}, entry {number}" if listed else f"{path}, line {line}"
            if not isinstance(entry, dict):
                raise PrismeError(f"{where}: expected an object with named fields")
            yield make_record(where, list(entry.items()))


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    token = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their marks
    line, counted, end = 1, 0, 0
    while found := token.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, end = _JSON.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            # In JSON Lines, an object cut short is noticed only on the line after it.
            at = line if text[counted] == "{" and error.colno == 1 else error.lineno
            raise PrismeError(f"{path}, line {at}: invalid JSON ({error.msg})") from None
        except RecursionError:
            raise PrismeError(f"{path}, line {line}: the JSON is nested too deeply") from None
        yield line, value


def _read_table(path: Path, text: str, is_header: HeaderTest) -> list[Record]:
    csv.field_size_limit(MAX_FILE_BYTES - 1)
    lines = io.StringIO(text).readlines()
    start, delimiter, header = _find_header(path, lines, is_header)
    # Spaces after the header's delimiters show that such spaces are layout, not text.
    spaced = f"{delimiter} " in lines[start]
    records = []
    for number, cells in _table_rows(path, lines, start + 1, delimiter, spaced):
        where = f"{path}, line {number}"
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        named = max(index for index, name in enumerate(header) if name.strip()) + 1
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise PrismeError(
                f"{where}: {len(cells)} cells under {named} columns; "
                f"a cell that holds {delimiter!r} or a line break needs double quotes"
            )
        records.append(make_record(where, list(zip(header, cells, strict=False))))
    return records


def _table_rows(
    path: Path, lines: list[str], start: int, delimiter: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise PrismeError(
            f"{path}, line {number}: a quote is not closed where its cell ends ({error}); "
            'put the whole cell in quotes, and write a quote inside it as ""'
        ) from None


def _find_header(path: Path, lines: list[str], is_header: HeaderTest) -> tuple[int, str, list[str]]:
    filled = [(number, line) for number, line in enumerate(lines[:1000]) if line.strip()]
    if not filled:
        raise PrismeError(f"{path} is empty")
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    for number, line in filled[:MAX_TITLE_ROWS]:
        for delimiter in usual + DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if is_header([column_key(cell) for cell in cells]):
                return number, delimiter, cells
    number, line = filled[0]
    raise PrismeError(
        f"{path}, line {number + 1}: no header with the expected columns; "
        f"the file starts with {line.strip()[:80]!r}"
    )
