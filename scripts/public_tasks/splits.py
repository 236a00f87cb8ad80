"""Rows, and how they are ordered, divided into splits and written."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Row(NamedTuple):
    prompt: str
    answer: str
    hops: int | None = None  # this and `kind` break scores down, and are never trained on
    kind: str | None = None
    answers: list[str] | None = None  # every answer that the source accepts


Splits = dict[str, list[Row]]


def one_line(text: str) -> str:
    return " ".join(text.split())


# `shuffled` and `permuted` do one job, but give different orders from one seed. Each task keeps the
# one with which its results were measured.


def shuffled(items: Iterable[Item]) -> list[Item]:
    result = list(items)
    Random(0).shuffle(result)
    return result


def permuted(items: Sequence[Item], rng: Random | None = None) -> list[Item]:
    return (rng or Random(0)).sample(items, len(items))


def distinct(rows: Iterable[Row], without: Collection[Row] = ()) -> list[Row]:
    """A row for each prompt that is not among `without`. Of repeats, the last one's label holds."""
    excluded = {row.prompt for row in without}
    return list({row.prompt: row for row in rows if row.prompt not in excluded}.values())


def disjoint(
    splits: Mapping[str, Iterable[Row]], order: Callable[[list[Row]], list[Row]]
) -> Splits:
    """Leaves each prompt in the first split that has it, and puts each split in `order`."""
    result = {}
    earlier: list[Row] = []
    for name, rows in splits.items():
        result[name] = order(distinct(rows, without=earlier))
        earlier += result[name]
    return result


def sample_splits(
    train: Iterable[Row], test: Iterable[Row], train_rows: int = 2000, scored_rows: int = 400
) -> Splits:
    """For a source with no dev split, which is therefore drawn from its training rows."""
    pool = shuffled(distinct(train))
    return {
        "train": pool[scored_rows : scored_rows + train_rows],
        "dev": pool[:scored_rows],
        "test": shuffled(distinct(test, without=pool))[:scored_rows],
    }


def is_test(split: str) -> bool:
    return split.startswith("test")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in rows:
            columns = {name: value for name, value in row._asdict().items() if value is not None}
            print(json.dumps(columns), file=file)
