"""JSON and JSON Lines as records, in the layouts in which datasets are published."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..errors import PrismeError
from .records import JSON, HeaderTest, Record, column_key, make_record
from .splits import Purpose, names_for, split_of


def read_json_records(
    path: Path, text: str, is_header: HeaderTest, purpose: Purpose
) -> Iterator[Record]:
    """Objects one after another, a list of them, or one object that holds them."""
    values = _top_level_values(path, text)
    opening = list(islice(values, 2))
    if len(opening) == 1 and isinstance(opening[0][1], dict):
        opening = [(1, _unwrapped(path, opening[0][1], is_header, purpose))]
    for line, value in chain(opening, values):
        is_list = isinstance(value, list)
        for number, entry in enumerate(value if is_list else [value], 1):
            where = f"{path}, entry {number}" if is_list else f"{path}, line {line}"
            if not isinstance(entry, dict):
                raise PrismeError(f"{where}: expected an object with named fields")
            yield make_record(where, entry.items())


def _unwrapped(path: Path, outer: dict[str, Any], is_header: HeaderTest, purpose: Purpose) -> Any:
    """The rows in a file's only object, or that object if it is itself a row."""
    inner = list(outer.values())
    holds_objects = bool(inner) and all(isinstance(value, dict) for value in inner)
    if is_header(list(map(column_key, outer))):
        if holds_objects and len(inner) > 1 and all(v.keys() == inner[0].keys() for v in inner):
            # By column and then by index, as pandas writes by default.
            return [{name: cells[index] for name, cells in outer.items()} for index in inner[0]]
        return outer
    if "qas" in outer or "paragraphs" in outer:  # one article or paragraph of SQuAD's layout
        return outer
    groups = {key: value for key, value in outer.items() if isinstance(value, list | dict)}
    if groups and all(map(split_of, groups)):
        parts = [groups[name] for name in names_for(purpose, groups, path)]
        parts = [
            p if isinstance(p, list) else _unwrapped(path, p, is_header, purpose) for p in parts
        ]
        return [row for part in parts for row in (part if isinstance(part, list) else [part])]
    if holds_objects:  # rows that are keyed by their ids
        return [
            row if "id" in map(column_key, row) else {"id": key, **row}
            for key, row in outer.items()
        ]
    lists = [key for key, value in outer.items() if isinstance(value, list)]
    if len(lists) > 1:
        raise PrismeError(f"{path} holds several lists ({', '.join(lists)}); keep one")
    return outer[lists[0]] if lists else outer


def _top_level_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each one, with its line."""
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
