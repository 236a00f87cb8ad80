"""The zeros with which a workbook shows its numbers. Our reader of workbooks gives only values."""

import io
import posixpath
import re
import zipfile
from decimal import Decimal
from xml.etree import ElementTree

_BUILT_IN = {"1": "0", "2": "0.00"}
_ONLY_ZEROS = re.compile(r"0+(\.0+)?")

Formats = dict[tuple[int, int], str]  # by row and column, both from 1


def shown(value: float, number_format: str = "0") -> str:
    """Padded as in `000` or `0.00`, but never rounded: 7 is not 7.0, and 1.567 keeps its digits."""
    whole, _, fraction = f"{abs(Decimal(f'{value:.15g}')):f}".partition(".")
    before, _, after = number_format.partition(".")
    text = f"{whole.zfill(len(before))}.{fraction.ljust(len(after), '0')}".removesuffix(".")
    return f"-{text}" if value < 0 else text


def padded_cells(raw: bytes) -> dict[str, Formats]:
    """For each sheet of an XLSX file, the cells whose format is made of zeros."""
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
