"""A user's rows with their answers, as a new JSONL, CSV or TSV file."""

import base64
import csv
import json
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from ..errors import PrismeError, unknown
from ..storage import replacing
from .records import Record, column_key

Cells = dict[str, Any]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OUTPUT_KINDS = (".jsonl", *_DELIMITERS)
_FORMULA = re.compile(r"[=@]|[+-](?![\d.,]*%?\Z)")  # but not a signed number


def require_room(records: Sequence[Record], added: Sequence[str]) -> None:
    """For the columns that will be `added`. As in any header, case does not count."""
    for record in records:
        if taken := [name for name in added if column_key(name) in record.fields]:
            raise PrismeError(f"{record.where}: the column {taken[0]} would be overwritten")


def require_new(path: Path) -> None:
    if path.suffix.lower() not in _OUTPUT_KINDS:
        raise unknown(f"kind of file {path}:", path.suffix, _OUTPUT_KINDS)
    if path.exists() or path.is_symlink():
        raise PrismeError(f"{path} already exists; delete it, or choose another name")


def write_rows(path: Path, rows: Sequence[Cells], generated: str) -> None:
    """Whole or not at all, and never over another file. A model wrote the column `generated`."""
    with replacing(path) as scratch:
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if delimiter := _DELIMITERS.get(path.suffix.lower()):
                _write_table(file, rows, generated, delimiter)
            else:
                file.writelines(_as_json(row) + "\n" for row in rows)
        try:
            path.touch(exist_ok=False)  # takes the name in one step, as a check could not
        except FileExistsError:
            raise PrismeError(
                f"{path} appeared while the rows were being answered; "
                "move it away, and the same command writes the finished answers"
            ) from None


def _write_table(file: TextIO, rows: Sequence[Cells], generated: str, delimiter: str) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(file, names, delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        cells = {name: _as_cell(value) for name, value in row.items()}
        if _FORMULA.match(cells[generated]):  # or a spreadsheet would run it
            cells[generated] = f"'{cells[generated]}"
        writer.writerow(cells)


def _as_cell(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return _as_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def _as_json(value: Any) -> str:
    """`json.dumps` would round a number to the nearest float."""
    match value:
        case Mapping():
            pairs = (f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(map(_as_json, value))}]"
        case float() | Decimal() if Decimal(str(value)).is_finite():
            return str(value)
        case float() | Decimal() if math.isnan(value):  # a numeric column's empty cell
            return "null"
        case None | int():
            return json.dumps(value)
        case _:
            return json.dumps(_as_cell(value), ensure_ascii=False)
