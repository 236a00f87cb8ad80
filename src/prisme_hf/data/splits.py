"""Which of a source's files, sheets, splits or rows are read for which purpose.

Test rows never train, and training rows are scored only where a source has no others.
"""

import logging
import re
from collections.abc import Collection
from typing import Literal

from ..errors import PrismeError
from .records import Record

logger = logging.getLogger(__name__)

Purpose = Literal["training", "evaluation"]
Split = Literal["train", "validation", "test"]

_WORDS: dict[Split, str] = {
    "test": "test|h[eo]ld[-_ ]?out",
    "validation": "dev|devel|development|val|valid|validation|eval|evaluation",
    "train": "train",
}
_PATTERNS = {
    split: re.compile(rf"(?<![a-z])(?:{words})(?:ing|s)?(?:sets?|data|dataset|split)?(?![a-z])")
    for split, words in _WORDS.items()
}
_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "fold", "data split", "dataset split")
_MOST_NAMED = 8  # in a message


def split_of(name: str) -> Split | None:
    """By the words of a name or a relative path, such as `devSet.csv` or `test/part-0.parquet`."""
    parts = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold().split("/")
    named = [[split for split in _WORDS if _PATTERNS[split].search(part)] for part in parts]
    # A folder such as `train_test_split` says nothing of the files that have a name of their own.
    decisive = [splits for splits in named if len(splits) == 1] or named
    return next((split for split in _WORDS if any(split in splits for splits in decisive)), None)


def names_for(purpose: Purpose, names: Collection[str], source: object) -> list[str]:
    """Those of a source's parts that serve the purpose. The others are named in a message."""
    splits = {name: split_of(name) for name in names}
    is_divided = any(split in ("validation", "test") for split in splits.values())
    wanted: list[tuple[Split | None, ...]] = [("test",), ("validation",), (None,), ("train",)]
    if purpose == "training":
        wanted = [("train",), (None,)] if is_divided else [("train", None)]
    groups = ([name for name in names if splits[name] in group] for group in wanted)
    chosen = next(filter(None, groups), [])
    if not chosen:
        raise PrismeError(
            f"{source} holds only test or validation rows ({listed(names)}), which are not trained "
            "on; to train on one of these anyway, name it alone"
        )
    if left := [name for name in names if name not in chosen]:
        logger.info(f"{source}: {listed(chosen)} read for {purpose}, and not {listed(left)}")
    elif purpose == "evaluation" and splits[chosen[0]] == "train":
        logger.warning(f"{source} has no test or validation rows, so {listed(chosen)} is read")
    return chosen


def records_for(purpose: Purpose, records: list[Record], source: object) -> list[Record]:
    """Those that serve the purpose, if a column such as `split` divides them."""
    for key in _SPLIT_COLUMNS:
        if not any(key in record.fields for record in records):
            continue
        values = [str(record.fields.get(key) or "").strip() for record in records]
        names = list(dict.fromkeys(values))
        if len(names) > 1 and any(map(split_of, names)):
            chosen = set(names_for(purpose, names, f"{source}, column {key!r}"))
            return [r for r, value in zip(records, values, strict=True) if value in chosen]
    return records


def listed(names: Collection[str]) -> str:
    shown = ", ".join(name or "(empty)" for name in list(names)[:_MOST_NAMED])
    return f"{shown} and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else shown
