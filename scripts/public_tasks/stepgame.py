"""StepGame (Shi et al. 2022): where one agent stands relative to another.

The source's files go by the number of statements, yet the two agents of a question are often
neighbours. `stepgame` takes the files as they are; `paths` samples evenly by the true distance.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from random import Random
from typing import NamedTuple

from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, distinct, shuffled

STEPGAME = Repository("ZhengxiangShi/StepGame", "5e6aff1563a6d7f46ee1f1aeff98b94e68c29005")
AGENT = re.compile(r"\b[A-Z]\b")
SHALLOW_HOPS = (1, 2, 3, 4)
DEEP_HOPS = (5, 6, 7, 8)


class Story(NamedTuple):
    statements: list[str]
    question: str
    relation: str

    def row(self, hops: int | None = None) -> Row:
        return Row(f"{' '.join(self.statements)}\n{self.question}\nAnswer:", self.relation, hops)


def build_stepgame(sources: Sources) -> Splits:
    def first_rows(split: str, lengths: Iterable[int], each: int) -> list[Row]:
        return [story.row() for n in lengths for story in read_stories(sources, split, n)[:each]]

    pool = shuffled(distinct(first_rows("train", (1, 2, 3), each=700)))
    return {
        "train": pool[:2000],
        "dev": shuffled(distinct(first_rows("valid", (1, 2, 3), each=140), without=pool))[:400],
        "deeper": shuffled(distinct(first_rows("valid", (4, 5), each=100))),
        "test": shuffled(distinct(first_rows("test", (1, 2, 3), each=140), without=pool))[:400],
    }


def build_paths(sources: Sources) -> Splits:
    def stories(split: str, lengths: Iterable[int]) -> list[Story]:
        return [story for n in lengths for story in read_stories(sources, split, n)]

    deep = sample_by_hops(stories("valid", (7, 8, 9, 10)), DEEP_HOPS, each=200)
    splits = {
        "train": sample_by_hops(stories("train", (1, 2, 3, 4)), SHALLOW_HOPS, each=3500),
        "dev": sample_by_hops(stories("valid", (1, 2, 3, 4, 5)), SHALLOW_HOPS, each=100),
        "deeper": deep[0::2],
        "test": sample_by_hops(stories("test", (1, 2, 3, 4, 5)), SHALLOW_HOPS, each=100),
        "test_deeper": deep[1::2],
    }
    return disjoint(splits, shuffled)


def read_stories(sources: Sources, split: str, statements: int) -> list[Story]:
    records = sources.json(STEPGAME, f"Dataset/CompleteVersion/clean/qa{statements}_{split}.json")
    return [Story(item["story"], item["question"], item["label"]) for item in records.values()]


def sample_by_hops(stories: Iterable[Story], wanted: Iterable[int], each: int) -> list[Row]:
    """Up to `each` rows for every wanted number of hops."""
    by_hops = defaultdict(list)
    for story in stories:
        by_hops[count_hops(story)].append(story)
    rows = []
    for hops in wanted:
        chosen = Random(hops).sample(by_hops[hops], min(each, len(by_hops[hops])))
        rows += [story.row(hops) for story in chosen]
    return rows


def count_hops(story: Story) -> int | None:
    """The statements on the shortest path between the question's agents, if there is one."""
    edges = [set(AGENT.findall(statement)) for statement in story.statements]
    if any(len(edge) != 2 for edge in edges):
        return None  # the story is faulty: some of the source's wordings repeat an agent
    first, second = AGENT.findall(story.question)
    within_reach = {first}
    for hops in range(len(edges) + 1):
        if second in within_reach:
            return hops
        within_reach |= {agent for edge in edges if edge & within_reach for agent in edge}
    return None
