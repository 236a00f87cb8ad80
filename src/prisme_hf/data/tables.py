"""Delimited text: rows of cells under a header, perhaps below a title."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import PrismeError
from .records import HeaderTest, Record, column_key, make_record

MAX_TITLE_ROWS = 20
DELIMITERS = ",;\t|"
_LONGEST_NAME = 200  # of a column, in characters
_QUOTING = 'put the whole cell in quotes, and write a quote inside it as ""'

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
            rows = _rows(path, lines, start, dialect, len(header))
            return under_header(header, rows, is_header)
    raise PrismeError(
        f"{path}, line {filled[0] + 1}: no header has the columns to read. The file starts with "
        f"{lines[filled[0]].strip()[:80]!r}; name them with --prompt-column and --answer-column"
    )


def _dialect_of(header: str, usual: str) -> dict[str, Any]:
    """Spaces after the header's delimiters show that such spaces are layout, and not text."""
    try:
        dialect = csv.Sniffer().sniff(header[:10_000], DELIMITERS)
    except csv.Error:  # one column
        return {"delimiter": usual}
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _rows(
    path: Path, lines: list[str], header_at: int, dialect: dict[str, Any], width: int
) -> list[Line]:
    """The rows below the header. Many TSVs are cells joined by tabs, in which a quote is text."""
    is_tsv = dialect["delimiter"] == "\t"
    bare = dialect | {"quoting": csv.QUOTE_NONE}
    try:
        rows = _parsed(path, lines, header_at + 1, dialect)
    except PrismeError:
        if not is_tsv:
            raise
        return _parsed(path, lines, header_at + 1, bare)
    if width == 1 or lines[header_at].startswith('"'):  # its writer quotes, so quotes are no text
        return rows
    merged = [row for row in rows if _is_merged(row[1], dialect["delimiter"], width)]
    if merged and is_tsv:
        return _parsed(path, lines, header_at + 1, bare)
    _require_no_swallowed_rows(rows, merged, dialect["delimiter"])
    return rows


def _parsed(path: Path, lines: list[str], start: int, dialect: dict[str, Any]) -> list[Line]:
    reader = csv.reader(lines[start:], strict=True, **dialect)
    rows = []
    number = start + 1
    try:
        for cells in reader:
            rows.append((f"{path}, line {number}", cells))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise PrismeError(
            f"{path}, line {number}: a quote is not closed where its cell ends ({error}); "
            f"{_QUOTING}"
        ) from None
    return rows


def _is_merged(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether quotes have joined what would otherwise be whole rows, or the cells of one."""
    if len(cells) == width and not any("\n" in cell for cell in cells):
        return False
    lines = [line for line in delimiter.join(cells).split("\n") if line.strip()]
    is_joined = len(lines) > 1 or len(cells) < width
    return is_joined and bool(lines) and all(line.count(delimiter) == width - 1 for line in lines)


def _require_no_swallowed_rows(rows: list[Line], merged: list[Line], delimiter: str) -> None:
    """A CSV's quoted cell may hold commas and line breaks, but hardly another row's label too."""
    values = (
        {pair for _, cells in rows for pair in enumerate(cells) if pair[1]} if merged else set()
    )
    for where, cells in merged:
        lines = [
            line.split(delimiter) for line in delimiter.join(cells).split("\n") if line.strip()
        ]
        for column in (n for n, cell in enumerate(cells) if "\n" not in cell):
            if len(lines) > 1 and all((column, line[column]) in values for line in lines):
                raise PrismeError(
                    f"{where}: a quote joins {len(lines)} lines that each look like a row; "
                    f"{_QUOTING}. If they are one cell, put the header's names in quotes too"
                )


def under_header(
    header: list[str], rows: Sequence[Line], is_header: HeaderTest
) -> Iterator[Record]:
    """Files that were joined repeat their header, which then names the rows below it."""
    rows = [(where, cells) for where, cells in rows if any(cell.strip() for cell in cells)]
    width = _named_width(header)
    # Cells under a trailing column with no name count only if every row has as many.
    if width < len(header) and all(len(cells) == len(header) for _, cells in rows):
        width = max([width, *(_named_width(cells) for _, cells in rows)])
    keys = _keys(header)
    for where, cells in rows:
        if _repeats_header(cells, keys, is_header):
            width = _named_width(cells) if _keys(cells) != keys else width
            header = cells
            keys = _keys(header)
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise PrismeError(
                f"{where}: {len(cells)} cells under {width} columns; "
                "a cell that holds the delimiter or a line break needs double quotes"
            )
        else:
            yield make_record(where, zip(header[:width], cells, strict=False))


def _named_width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells) if cell.strip()) + 1


def _keys(cells: list[str]) -> set[str]:
    return {column_key(cell) for cell in cells if len(cell) <= _LONGEST_NAME} - {""}


def _repeats_header(cells: list[str], keys: set[str], is_header: HeaderTest) -> bool:
    """In any case and order. A single name in common may as well be a row's own text."""
    own = _keys(cells)
    return len(own & keys) > 1 and (own == keys or is_header(list(own)))
