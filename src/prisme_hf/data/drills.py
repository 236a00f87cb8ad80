"""Drills: short chains of statements in nonsense, on which the marks first learn to hop.

Where no row of a task is shallow, nothing else gets hops started. A drill is made of the task's own
words: those that nearly every row has join the others into statements. It knows nothing else of
the task.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from random import Random
from string import ascii_uppercase
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from .examples import Example
from .rows import TokenRows

MOST_DRILLS = 16_000
_COUNTED_ROWS = 2000
_MOST_WORDS = 2000
_NEARLY_ALL = 0.97  # of the rows
_FEWEST_JOINING = 3
_HOPS = (1, 1, 2, 2, 3, 3, 4)
_NAMES_IN_A_DRILL = 16  # at most
_MOST_TRIES = 29  # at a link that changes no answer; about half succeed
_TRIES_FOR_A_NAME = 5  # that is in neither chain


class Drill(NamedTuple):
    statements: list[tuple[str, ...]]  # in each, the last name follows from all the others
    start: str
    options: list[str]  # none, if the question is where the chain ends
    answer: str


def chain_end(names: list[str], hops: int, rng: Random) -> Drill:
    """Where does the chain from this name end?"""
    chains = [_take(names, hops + 1) for _ in range(rng.randint(2, 3))]
    statements: list[tuple[str, ...]] = [link for chain in chains for link in pairwise(chain)]
    return Drill(statements, chains[0][0], [], chains[0][-1])


def reached(names: list[str], hops: int, rng: Random) -> Drill:
    """Which of two names does it reach, in a tangle of other links?

    Each name ends a chain of its own, and the two are tangled alike, so neither stands out.
    Marks that have only seen bare chains do not find their way through a long story.
    """
    chains = [_take(names, hops + 1) for _ in range(2)]
    links: list[tuple[str, ...]] = [link for chain in chains for link in pairwise(chain)]
    ends = [chain[-1] for chain in chains]
    tries = rng.randint(0, _MOST_TRIES)
    linked = [*chains[0], *chains[1], *_take(names, 1 + tries // _TRIES_FOR_A_NAME)]
    for _ in range(tries):
        link = tuple(rng.sample(linked, 2))
        first, second = (_distances([*links, link], chain[0]) for chain in chains)
        is_harmless = [*map(first.get, ends), *map(second.get, ends)] == [hops, None, None, hops]
        if is_harmless and link not in links and link[::-1] not in links:
            links.append(link)
    return Drill(links, chains[0][0], ends, ends[0])


def both_conditions(names: list[str], hops: int, rng: Random) -> Drill:
    """Which of two names does it reach, if each needs two others?"""
    start, other, met, also_met, unmet, right, wrong = _take(names, 7)
    statements: list[tuple[str, ...]] = [(start, also_met), (other, unmet)]
    statements += pairwise([start, *_take(names, max(0, hops - 2)), met])
    statements.append((*rng.sample([met, also_met], 2), right))
    statements.append((*rng.sample([rng.choice([met, also_met]), unmet], 2), wrong))
    return Drill(statements, start, [right, wrong], right)


KINDS = [chain_end, reached, reached, both_conditions]


def write_drills(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, count: int, seed: int
) -> TokenRows:
    joining, names = _words_of(examples)
    rng = Random(seed)
    drills = [
        rng.choice(KINDS)(rng.sample(names, _NAMES_IN_A_DRILL), rng.choice(_HOPS), rng)
        for _ in range(count)
    ]
    texts = [_worded(drill, joining, rng) for drill in drills]
    answers = [" " + drill.answer for drill in drills]
    encoded = (tokenizer(part, add_special_tokens=False)["input_ids"] for part in (texts, answers))
    return TokenRows.from_pairs(list(zip(*encoded, strict=True)))


def _words_of(examples: Sequence[Example]) -> tuple[list[str], list[str]]:
    """(joining words, names). A name that also joined statements would not be followed."""
    prompts = (turn["content"] for example in examples[:_COUNTED_ROWS] for turn in example.turns())
    rows = [re.findall(r"\w+", prompt) for prompt in prompts]
    counts = Counter(word for row in rows for word in row)
    rows_with = Counter(word for row in rows for word in set(row))
    words = [word for word, _ in counts.most_common(_MOST_WORDS)] or ["is"]
    joining = [word for word in words if rows_with[word] >= _NEARLY_ALL * len(rows)]
    if not _FEWEST_JOINING <= len(joining) <= len(words) - _NAMES_IN_A_DRILL:
        joining = words[:_FEWEST_JOINING]
    names = [word for word in words if word not in joining]
    if len(names) < _NAMES_IN_A_DRILL:
        names = sorted({*names, *ascii_uppercase} - set(joining))
    return joining, names


def _take(names: list[str], count: int) -> list[str]:
    return [names.pop() for _ in range(count)]


def _distances(links: list[tuple[str, ...]], start: str) -> dict[str, int]:
    """In links, of each name that `start` reaches."""
    distances = {start: 0}
    queue = [start]
    for name in queue:
        for source, target in links:
            if source == name and target not in distances:
                distances[target] = distances[name] + 1
                queue.append(target)
    return distances


def _worded(drill: Drill, joining: list[str], rng: Random) -> str:
    def some(fewest: int, most: int) -> list[str]:
        return rng.choices(joining, k=rng.randint(fewest, most))

    follows = some(1, 2)
    sentences = [
        " ".join([*some(0, 1), ", ".join(conditions), *follows, conclusion]) + "."
        for *conditions, conclusion in drill.statements
    ]
    rng.shuffle(sentences)
    question = [*some(1, 1), drill.start]
    for option in rng.sample(drill.options, len(drill.options)):
        question += [*some(1, 1), option]
    question += [] if drill.options else some(0, 3)
    return " ".join(sentences + question) + "?\nAnswer:"
