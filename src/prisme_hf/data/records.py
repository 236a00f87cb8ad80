"""A record: one entry of a user's data, with named fields and a place to name in errors."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow

from ..errors import PrismeError

MAX_RECORDS = 5_000_000
UNNAMED = "unnamed:"  # and its place: the key of a column that has no name

HeaderTest = Callable[[Sequence[str]], bool]


class _AsWritten(float):
    """A JSON number that is a float to a chat template, and as text stays 1.50 and not 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


# NaN is how Python writes an empty cell.
JSON = json.JSONDecoder(
    parse_float=_AsWritten, parse_constant=lambda name: None if name == "NaN" else name
)


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    fields: dict[str, Any]  # keyed by `column_key`
    names: dict[str, str] = field(default_factory=dict)  # as written, where that is not the key

    def as_written(self) -> dict[str, Any]:
        return {self.names.get(key, key): value for key, value in self.fields.items()}


def column_key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def make_record(where: str, pairs: Iterable[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    names: dict[str, str] = {}
    for place, (name, value) in enumerate(pairs):
        name = str(name)
        if not (key := column_key(name)):
            key = f"{UNNAMED} {place}"
            name = f"Unnamed: {place}" if name in names.values() else name  # as pandas names them
        if key in fields:
            raise PrismeError(f"{where}: two columns are named {name.strip()!r}; rename one")
        fields[key] = value
        if name != key:
            names[key] = name
    return Record(where, fields, names)


def each_question(record: Record) -> Iterator[Record]:
    """SQuAD nests questions in paragraphs, and those in articles. Any other record is one row."""
    for key, noun in (("paragraphs", "paragraph"), ("qas", "question")):
        inner = record.fields.get(key)
        if isinstance(inner, list) and all(isinstance(entry, dict) for entry in inner):
            if key == "paragraphs" and not any("qas" in entry for entry in inner):
                continue  # they are passages
            outer = Record("", {k: v for k, v in record.fields.items() if k != key}, record.names)
            for number, entry in enumerate(inner, 1):
                where = f"{record.where}, {noun} {number}"
                yield from each_question(make_record(where, (outer.as_written() | entry).items()))
            return
    yield record


def text_of(record: Record, key: str, may_be_empty: bool = False) -> str:
    value = record.fields[key]
    if isinstance(value, list | dict | bytes):
        raise PrismeError(f"{record.where}: {key!r} holds a {type(value).__name__}, not text")
    is_missing = value is None or value != value  # NaN is how a numeric column says "empty"
    text = "" if is_missing else json.dumps(value) if isinstance(value, bool) else str(value)
    if not (text.strip() or may_be_empty):
        raise PrismeError(f"{record.where}: {key!r} is empty")
    return require_encodable(text, record.where)


def require_encodable(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PrismeError(f"{where}: the text holds half of a surrogate pair") from None
    return text


def within_limit(name: object, records: Iterable[Record]) -> list[Record]:
    taken = list(islice(records, MAX_RECORDS + 1))
    if len(taken) > MAX_RECORDS:
        raise PrismeError(f"{name} has more than the limit of {MAX_RECORDS:,} rows")
    return taken


def arrow_records(name: object, table: pyarrow.Table) -> Iterator[Record]:
    if len(table) > MAX_RECORDS:
        raise PrismeError(f"{name} has more than the limit of {MAX_RECORDS:,} rows")
    columns = [
        # As a Python float, a float32 0.1 would be 0.10000000149011612.
        column.cast("string").cast("float64") if column.type == pyarrow.float32() else column
        for column in table.columns
    ]
    for number, row in enumerate(zip(*(c.to_pylist() for c in columns), strict=True), 1):
        yield make_record(f"{name}, row {number}", zip(table.column_names, row, strict=True))
