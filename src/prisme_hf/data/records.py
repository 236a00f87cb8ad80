"""A record: one row of a user's data, with named fields and a place to name in errors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow
import pyarrow.parquet

from ..errors import PrismeError

MAX_RECORDS = 5_000_000

HeaderTest = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Record:
    where: str  # file and line, for messages
    fields: dict[str, Any]  # keyed by `column_key`


def column_key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


def make_record(where: str, pairs: Iterable[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = column_key(name)
        if key and key in fields:
            raise PrismeError(f"{where}: two columns are named {name.strip()!r}; rename one")
        fields[key] = value
    return Record(where, fields)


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
