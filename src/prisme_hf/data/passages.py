"""Passages in a list or an object, as the text that a prompt shows of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import PrismeError
from .records import Record, column_key, text_of

_TITLES = ("title", "titles", "heading")
# No other field reaches the prompt: one such as `is_supporting` would give the answer away.
_BODIES = (
    *("text", "texts", "paragraph text", "passage text", "sentences", "sentence", "content"),
    *("contents", "page content", "paragraph", "paragraphs", "passage", "context", "body"),
)


def passages_of(record: Record, key: str, may_be_empty: bool = False) -> str:
    """A column's text. Each of several passages gets a line, which starts with its title."""
    value = record.fields[key]
    if isinstance(value, list | tuple | Mapping):
        try:
            lines = _lines(value, f"{record.where}: {key!r}")
        except RecursionError:
            raise PrismeError(f"{record.where}: {key!r} is nested too deeply") from None
        record = replace(record, fields={key: "\n".join(filter(None, lines))})
    return text_of(record, key, may_be_empty)


def _lines(value: Any, where: str) -> list[str]:
    match value:
        case Mapping():
            return _object_lines({column_key(str(k)): v for k, v in value.items()}, where)
        case [str() as title, list() | tuple() as sentences]:  # HotpotQA's pairs
            return [_titled(title, sentences, where)]
        case list() | tuple():
            return [line for item in value for line in _lines(item, where)]
    return ["" if value is None else str(value).strip()]


def _object_lines(fields: dict[str, Any], where: str) -> list[str]:
    title = next((fields[key] for key in _TITLES if key in fields), None)
    body = next((fields[key] for key in _BODIES if fields.get(key) is not None), None)
    if body is None and fields:
        raise PrismeError(
            f"{where} holds an object with the fields {', '.join(fields)}, and no passage; "
            "put its text under `text`, and any title under `title`"
        )
    if not isinstance(title, list):
        return [_titled(title, body, where)] if title else _lines(body, where)
    # `datasets` stores a list of objects as an object of lists.
    if not isinstance(body, list) or len(title) != len(body):
        raise PrismeError(f"{where} has {len(title)} titles, and not as many passages")
    return [_titled(*pair, where) for pair in zip(title, body, strict=True)]


def _titled(title: Any, body: Any, where: str) -> str:
    text = " ".join(filter(None, _lines(body, where)))
    return f"{str(title).strip()}: {text}" if title else text
