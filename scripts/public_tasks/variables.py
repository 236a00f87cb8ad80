"""Variable tracking, generated after RULER (Hsieh et al. 2024): which variables hold a value.

A chain gives a number to one variable and hands it on, a hop at a time. RULER's default of one
chain can be passed by copying every name, so a row here interleaves several of the same length.
Rows have no prose: `scripts/benchmarks/documents.py` adds it around the statements.
"""

from collections.abc import Iterable
from itertools import pairwise
from random import Random
from string import ascii_uppercase
from typing import NamedTuple

from .sources import Sources
from .splits import Row, Splits, disjoint, shuffled

NAME_LETTERS = 5
VALUES = range(10_000, 100_000)
CHAIN_COUNTS = (2, 3)
SHALLOW_HOPS = (1, 2, 3, 4)
DEEP_HOPS = (5, 6, 7, 8)


class Chain(NamedTuple):
    value: int
    names: list[str]

    def statements(self) -> list[str]:
        copies = [f"VAR {later} = VAR {earlier}." for earlier, later in pairwise(self.names)]
        return [f"VAR {self.names[0]} = {self.value}.", *copies]


def build(_sources: Sources) -> Splits:
    splits = {
        "train": draw_rows("train", SHALLOW_HOPS, each=1000),
        "dev": draw_rows("dev", SHALLOW_HOPS, each=100),
        "deeper": draw_rows("deeper", DEEP_HOPS, each=100),
        "test": draw_rows("test", SHALLOW_HOPS, each=100),
        "test_deeper": draw_rows("test_deeper", DEEP_HOPS, each=100),
    }
    return disjoint(splits, shuffled)


def draw_rows(seed: str, wanted_hops: Iterable[int], each: int) -> list[Row]:
    rng = Random(seed)
    return [draw_row(hops, rng) for hops in wanted_hops for _ in range(each)]


def draw_row(hops: int, rng: Random) -> Row:
    chains = draw_chains(rng.choice(CHAIN_COUNTS), hops + 1, rng)
    statements = " ".join(interleaved(chains, rng))
    asked = rng.choice(chains)
    prompt = f"{statements}\nWhich variables have the value {asked.value}?\nAnswer:"
    return Row(prompt, " ".join(asked.names), hops)


def draw_chains(count: int, length: int, rng: Random) -> list[Chain]:
    """No two share a name or a value."""
    names: list[str] = []
    while len(names) < count * length:
        name = "".join(rng.choices(ascii_uppercase, k=NAME_LETTERS))
        if name not in names:
            names.append(name)
    values = rng.sample(VALUES, count)
    return [Chain(value, names[index::count]) for index, value in enumerate(values)]


def interleaved(chains: list[Chain], rng: Random) -> list[str]:
    """Each chain keeps its order, so that a variable is set before it is read."""
    turns = []
    for chain in chains:
        turns += [iter(chain.statements())] * len(chain.names)
    rng.shuffle(turns)
    return [next(statements) for statements in turns]
