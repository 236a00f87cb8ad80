"""The ways in which data marks a turn or a row as one not to learn from."""

from collections.abc import Mapping, Sequence
from typing import Any

from .records import Record

# As OpenAI, Axolotl, SWIFT, TRL's unpaired preferences and LLaMA-Factory write them.
TURN_MARKS = ("weight", "train", "training", "loss")
_ROW_MARKS = ("weight", "train", "kto tag")
_NO = ("false", "0", "0.0")
_YES = ("true", "1", "1.0")


def is_marked_bad(fields: Mapping[str, Any], marks: Sequence[str] = TURN_MARKS) -> bool:
    return any(_word(fields.get(mark)) in _NO for mark in marks)


def row_marks(records: Sequence[Record]) -> list[str]:
    """The columns that may be such marks. A `label` is one only if it always says yes or no."""
    labels = {_word(record.fields.get("label")) for record in records}
    return [*_ROW_MARKS, "label"] if labels <= {*_NO, *_YES, "none", ""} else list(_ROW_MARKS)


def _word(value: object) -> str:
    return str(value).strip().lower()
