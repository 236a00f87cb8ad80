"""Sampling the splits, without repeats, and the figures that describe them."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from random import Random
from statistics import fmean
from typing import Any, TypedDict

from ..errors import PrismeError
from .problem import Problem
from .splits import FAMILIES, Split, SuiteSpec, plan_splits

# A cell that repeats itself this often in a row has no problems left to give.
MAX_REPEATS = 2_000


class Item(TypedDict):
    id: str
    family: str
    template: int
    depth: int
    prompt: str
    answer: str


@dataclass(frozen=True)
class GeneratedSplit:
    name: str
    items: list[Item]
    summary: dict[str, Any]  # the split's entry in the manifest


def canonical_lines(items: Iterable[Item]) -> Iterator[bytes]:
    """The bytes of a split's JSONL file, which its SHA-256 covers."""
    for item in items:
        yield json.dumps(item, sort_keys=True).encode() + b"\n"


def hash_items(items: Iterable[Item]) -> str:
    return hashlib.sha256(b"".join(canonical_lines(items))).hexdigest()


def generate_splits(spec: SuiteSpec) -> Iterator[GeneratedSplit]:
    """Every split in order, test splits included: callers guard those."""
    seen: set[str] = set()
    trained: set[tuple[str, Hashable]] = set()
    for split in plan_splits(spec):
        items, problems, dropped = _sample_split(split, seen)
        essences = [(i["family"], p.essence) for i, p in zip(items, problems, strict=True)]
        summary = {
            "items": len(items),
            "sha256": hash_items(items),
            "dropped_repeats": dropped,
            "problems_in_train": sum(essence in trained for essence in essences),
            "guesses": _score_guesses(items, problems),
        }
        if split.name == "train":
            trained.update(essences)
        yield GeneratedSplit(split.name, items, summary)


def generate_split(spec: SuiteSpec, name: str) -> GeneratedSplit:
    if name == "train":
        return next(generate_splits(spec))
    return _held_out_splits(spec)[name]


@lru_cache(maxsize=2)
def _held_out_splits(spec: SuiteSpec) -> dict[str, GeneratedSplit]:
    # They are small, but each depends on all of `train` for its repeats: pay for that once.
    return {split.name: split for split in generate_splits(spec) if split.name != "train"}


def _sample_split(split: Split, seen: set[str]) -> tuple[list[Item], list[Problem], int]:
    items: list[Item] = []
    problems: list[Problem] = []
    draws: Counter[str] = Counter()
    cells = split.cells
    for number in range(split.items):
        lap, cell = divmod(number, len(cells))
        family, template, depth = cells[cell]
        turn = lap + cell // len(split.families)  # counts up within a cell, and across cells
        for _ in range(MAX_REPEATS):
            index = draws[family]
            draws[family] += 1
            # Hashed, not added: with seed + index, two streams are one sequence shifted.
            stream = hashlib.sha256(f"{split.seed}:{split.name}:{family}:{index}".encode())
            rng = Random(int.from_bytes(stream.digest()))
            problem = FAMILIES[family](rng, template, depth, turn)
            prompt, answer = f"{problem.question} Answer:", f" {problem.answer}"
            if prompt + answer not in seen:
                break
        else:
            raise PrismeError(
                f"{split.name} cannot be filled: family {family}, template {template}, "
                f"depth {depth} has run out of new problems. Ask for fewer items."
            )
        seen.add(prompt + answer)
        problems.append(problem)
        items.append(
            Item(
                id=f"{split.name}-{family}-{index}",
                family=family,
                template=template,
                depth=depth,
                prompt=prompt,
                answer=answer,
            )
        )
    return items, problems, draws.total() - len(items)


def _score_guesses(items: list[Item], problems: list[Problem]) -> dict[str, dict[str, float]]:
    """Per family, the exact match of strategies that do no reasoning."""
    by_family = defaultdict(list)
    for item, problem in zip(items, problems, strict=True):
        by_family[item["family"]].append(problem)
    scores = {}
    for family, group in by_family.items():
        guesses = {
            "uniform": fmean((p.answer in p.candidates) / len(set(p.candidates)) for p in group),
            "most_frequent": max(Counter(p.answer for p in group).values()) / len(group),
            "first": fmean(p.answer == p.candidates[0] for p in group),
            "last": fmean(p.answer == p.candidates[-1] for p in group),
        }
        scores[family] = {guess: round(score, 4) for guess, score in guesses.items()}
    return scores
