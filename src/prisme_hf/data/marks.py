"""The ways in which data marks a turn or a row as one not to learn from."""

from collections.abc import Mapping, Sequence
from typing import Any

from .records import Record

# As OpenAI, Axolotl, SWIFT, TRL's unpaired preferences and LLaMA-Factory write them.
TURN_MARKS = ("weight", "train", "training", "loss")
_ROW_MARKS = ("weight", "train", "label", "kto tag")
_NO = ("false", "0", "0.0")
_YES = ("true", "1", "1.0")


def is_marked_bad(fields: Mapping[str, Any], marks: Sequence[str] = TURN_MARKS) -> bool:
    return any(_word(fields.get(mark)) in _NO for mark in marks)


def row_marks(records: Sequence[Record]) -> list[str]:
    """The columns that may be such marks: those that only ever say yes or no."""
    words = {*_NO, *_YES, "none", ""}
    return [key for key in _ROW_MARKS if all(_word(r.fields.get(key)) in words for r in records)]


def _word(value: object) -> str:
    return str(value).strip().lower()
