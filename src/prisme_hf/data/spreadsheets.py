"""Delimited text and workbooks: rows of cells under a header, perhaps below a title."""

import csv
import io
import zipfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from ..errors import PrismeError
from ..terminal import say
from .number_formats import Formats, padded_cells, shown
from .records import HeaderTest, Record, column_key, make_record

MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"

Row = tuple[str, list[str]]  # where it is, and its cells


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
            return _under_header(header, _table_rows(path, lines, start + 1, dialect))
    raise PrismeError(
        f"{path}, line {filled[0] + 1}: no header with the expected columns; "
        f"the file starts with {lines[filled[0]].strip()[:80]!r}"
    )


def read_workbook(path: Path, raw: bytes, is_header: HeaderTest) -> Iterator[Record]:
    """Every sheet that has the header."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(raw))
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except CalamineError as error:
        raise PrismeError(f"{path} is not a readable workbook: {error}") from None
    is_xlsx = ".xlsx" in path.name.lower() and zipfile.is_zipfile(io.BytesIO(raw))
    padded = padded_cells(raw) if is_xlsx else {}
    for name, sheet in sheets.items():
        if not is_xlsx and any(isinstance(cell, float) for cells in sheet for cell in cells):
            say(f"{path}: numbers are read without their format, so 007 is 7; XLSX keeps the zeros")
        rows = _sheet_rows(f"{path}, sheet {name}", sheet, padded.get(name, {}))
        opening = (cells for _, cells in islice(rows, MAX_TITLE_ROWS + 1))
        if header := next((c for c in opening if is_header(list(map(column_key, c)))), None):
            yield from _under_header(header, rows)
        elif sheet:
            say(f"{path}: sheet {name} has no header with the expected columns, and is not read")


def _sheet_rows(where: str, sheet: list[list[Any]], formats: Formats) -> Iterator[Row]:
    for row, cells in enumerate(sheet, 1):
        texts = [
            shown(cell, formats.get((row, column), "0"))
            if type(cell) in (int, float)
            else str(cell)
            for column, cell in enumerate(cells, 1)
        ]
        yield f"{where}, row {row}", texts


def _dialect_of(header: str, usual: str) -> dict[str, Any]:
    """Spaces after the header's delimiters show that such spaces are layout, and not text."""
    try:
        dialect = csv.Sniffer().sniff(header[:10_000], DELIMITERS)
    except csv.Error:  # one column
        return {"delimiter": usual}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _table_rows(path: Path, lines: list[str], start: int, dialect: dict[str, Any]) -> list[Row]:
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


def _under_header(header: list[str], rows: Iterable[Row]) -> Iterator[Record]:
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
