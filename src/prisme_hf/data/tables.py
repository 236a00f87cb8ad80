"""Delimited text: rows of cells under a header, perhaps below a title."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import PrismeError
from .records import HeaderTest, Record, column_key, make_record

MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"

Line = tuple[str, list[str]]  # where it is, and its cells


def read_table(path: Path, text: str, is_header: HeaderTest) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text).readlines()
    filled = list(islice((n for n, line in enumerate(lines) if line.strip()), MAX_TITLE_ROWS + 1))
    if not filled:
        raise PrismeError(f"{path} is empty")
    for start in filled:
        dialect = _dialect_of(lines[start], "\t" if ".tsv" in path.name.lower() else ",")
        header = next(csv.reader([lines[start]], **dialect))
        if is_header([column_key(cell) for cell in header]):
            return under_header(header, _table_rows(path, lines, start + 1, dialect))
    raise PrismeError(
        f"{path}, line {filled[0] + 1}: no header with the expected columns; "
        f"the file starts with {lines[filled[0]].strip()[:80]!r}"
    )


def _dialect_of(header: str, usual: str) -> dict[str, Any]:
    """Spaces after the header's delimiters show that such spaces are layout, and not text."""
    try:
        dialect = csv.Sniffer().sniff(header[:10_000], DELIMITERS)
    except csv.Error:  # one column
        return {"delimiter": usual}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _table_rows(path: Path, lines: list[str], start: int, dialect: dict[str, Any]) -> list[Line]:
    reader = csv.reader(lines[start:], strict=True, **dialect)
    rows = []
    number = start + 1
    try:
        for cells in reader:
            rows.append((f"{path}, line {number}", cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        if dialect["delimiter"] == "\t":  # cells joined by tabs alone, in which quotes are text
            return _table_rows(path, lines, start, dialect | {"quoting": csv.QUOTE_NONE})
        raise PrismeError(
            f"{path}, line {number}: a quote is not closed where its cell ends ({error}); "
            'put the whole cell in quotes, and write a quote inside it as ""'
        ) from None
    return rows


def under_header(header: list[str], rows: Iterable[Line]) -> Iterator[Record]:
    named = max(index for index, name in enumerate(header) if name.strip()) + 1
    for where, cells in rows:
        # Joined files repeat their header. In a single column, that may as well be a row.
        if not any(cell.strip() for cell in cells) or (cells == header and named > 1):
            continue
        if len(cells) < named or any(cell.strip() for cell in cells[named:]):
            raise PrismeError(
                f"{where}: {len(cells)} cells under {named} columns; "
                "a cell that holds the delimiter or a line break needs double quotes"
            )
        yield make_record(where, zip(header, cells, strict=False))
