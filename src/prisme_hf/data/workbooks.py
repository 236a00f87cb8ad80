"""XLSX, XLS and ODS files, with the zeros that a number's format shows."""

import io
import logging
import posixpath
import re
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..errors import PrismeError
from ..extras import import_extra
from .records import HeaderTest, Record, column_key
from .splits import Purpose, names_for
from .tables import MAX_TITLE_ROWS, Line, under_header

logger = logging.getLogger(__name__)

_BUILT_IN = {"1": "0", "2": "0.00"}
_ONLY_ZEROS = re.compile(r"0+(\.0+)?")

Formats = dict[tuple[int, int], str]  # by row and column, both from 1


def read_workbook(
    path: Path, raw: bytes, is_header: HeaderTest, purpose: Purpose
) -> Iterator[Record]:
    """Every sheet that has the header, unless their names say that they are splits."""
    calamine = import_extra("python_calamine", "workbooks", f"reading {path}")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(raw))
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except calamine.CalamineError as error:
        raise PrismeError(f"{path} is not a readable workbook: {error}") from None
    is_xlsx = ".xlsx" in path.name.lower() and zipfile.is_zipfile(io.BytesIO(raw))
    padded = _padded_cells(raw) if is_xlsx else {}
    tables = {}
    for name, sheet in sheets.items():
        if not is_xlsx and any(isinstance(cell, float) for cells in sheet for cell in cells):
            logger.warning(
                f"{path}: numbers are read without their format, so 007 is 7; XLSX keeps the zeros"
            )
        rows = _sheet_rows(f"{path}, sheet {name}", sheet, padded.get(name, {}))
        opening = (cells for _, cells in islice(rows, MAX_TITLE_ROWS + 1))
        if header := next((c for c in opening if is_header(list(map(column_key, c)))), None):
            tables[name] = (header, rows)
        elif sheet:
            logger.warning(
                f"{path}: sheet {name} has no header with the expected columns, and is not read"
            )
    for name in names_for(purpose, tables, path) if len(tables) > 1 else tables:
        header, rows = tables[name]
        yield from under_header(header, list(rows), is_header)


def _sheet_rows(where: str, sheet: list[list[Any]], formats: Formats) -> Iterator[Line]:
    for row, cells in enumerate(sheet, 1):
        texts = [
            _shown(cell, formats.get((row, column), "0"))
            if type(cell) in (int, float)
            else str(cell)
            for column, cell in enumerate(cells, 1)
        ]
        yield f"{where}, row {row}", texts


def _shown(value: float, number_format: str) -> str:
    """Padded as in `000` or `0.00`, but never rounded: 7 is not 7.0, and 1.567 keeps its digits."""
    whole, _, fraction = f"{abs(Decimal(f'{value:.15g}')):f}".partition(".")
    before, _, after = number_format.partition(".")
    text = f"{whole.zfill(len(before))}.{fraction.ljust(len(after), '0')}".removesuffix(".")
    return f"-{text}" if value < 0 else text


def _padded_cells(raw: bytes) -> dict[str, Formats]:
    """By sheet, the XLSX cells whose format is made of zeros. Calamine gives only values."""
    with zipfile.ZipFile(io.BytesIO(raw)) as book:

        def find(part: str, path: str) -> list[ElementTree.Element]:
            is_there = part in book.namelist()
            return ElementTree.fromstring(book.read(part)).findall(path) if is_there else []

        custom = find("xl/styles.xml", "{*}numFmts/*")
        codes = _BUILT_IN | {e.attrib["numFmtId"]: e.attrib["formatCode"] for e in custom}
        styles = [
            codes.get(e.get("numFmtId", ""), "") for e in find("xl/styles.xml", "{*}cellXfs/*")
        ]
        padding = {str(n): code for n, code in enumerate(styles) if _ONLY_ZEROS.fullmatch(code)}
        parts = {e.get("Id"): e.attrib["Target"] for e in find("xl/_rels/workbook.xml.rels", "*")}
        sheets = {}
        for sheet in find("xl/workbook.xml", "{*}sheets/*") if padding else ():
            link = next(value for key, value in sheet.items() if key.endswith("}id"))
            cells = find(posixpath.join("xl", parts[link]).lstrip("/"), "{*}sheetData/*/*[@r][@s]")
            sheets[sheet.attrib["name"]] = {
                _place(cell.attrib["r"]): padding[style]
                for cell in cells
                if (style := cell.attrib["s"]) in padding
            }
    return sheets


def _place(reference: str) -> tuple[int, int]:
    """`AB7` is row 7, column 28."""
    letters = reference.rstrip("0123456789")
    column = sum(26**n * (ord(letter) - ord("A") + 1) for n, letter in enumerate(letters[::-1]))
    return int(reference.removeprefix(letters)), column
