"""Questions generated after ProsQA (Hao et al. 2024): which of two kinds a person belongs to.

ProsQA's own questions can mostly be answered from the shape of the graph. Here the wrong kind lies
as deep below another person as the right kind lies below the one asked about, and rows ask about
the two people in turn. The words are ProsQA's, and its own questions are the `_official` splits.
"""

import math
from collections.abc import Iterable, Mapping
from random import Random
from typing import Any, NamedTuple

from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, permuted

COCONUT = Repository("facebookresearch/coconut", "27273cb8cca4bb763c041a63b036d0c3b7cbbb48")
NODES = 25
PEOPLE = (0, 1)  # the nodes that a question can be about
UNREACHABLE = math.inf
# Whose descendants a new node may not attach to. This keeps the two people's kinds largely apart.
AVOIDED_PEOPLE = (*PEOPLE, None)
AVOIDED_WEIGHTS = (35, 35, 30)
PARENT_COUNTS = range(8)
PARENT_COUNT_WEIGHTS = [1.5**count / math.factorial(count) for count in PARENT_COUNTS]  # Poisson
DEPTH_PREFERENCE = 1.5  # deeper nodes are likelier parents, which makes long paths


class Node(NamedTuple):
    """A person if it has no parents, and otherwise a kind that each parent belongs to."""

    parents: list[int]
    hops_from: list[float]  # each of PEOPLE
    depth: int  # hops from the nearest node without parents


class Question(NamedTuple):
    person: int
    right: int
    wrong: int
    hops: int

    def mirrored(self) -> "Question":
        return Question(1 - self.person, right=self.wrong, wrong=self.right, hops=self.hops)


class Words(NamedTuple):
    names: list[str]
    kinds: list[str]


def build(sources: Sources) -> Splits:
    valid = sources.json(COCONUT, "data/prosqa_valid.json")
    symbols = sorted({symbol for record in valid for symbol in record["idx_to_symbol"]})
    words = Words(list(filter(str.istitle, symbols)), list(filter(str.islower, symbols)))
    splits = {
        "test": draw_rows("test", {3: 230, 4: 230, 5: 40}, words, rows_per_graph=2),
        "dev": draw_rows("dev", {3: 150, 4: 150}, words, rows_per_graph=2),
        "train": draw_rows("train", {3: 4000, 4: 4000}, words, rows_per_graph=8),
        "test_official": map(official_row, sources.json(COCONUT, "data/prosqa_test.json")),
        "dev_official": map(official_row, valid),
    }
    return disjoint(splits, permuted)


def official_row(record: dict[str, Any]) -> Row:
    answer = record["idx_to_symbol"][record["target"]]
    return Row(f"{record['question']}\nAnswer:", answer, hops=len(record["steps"]))


def draw_rows(
    seed: str, rows_by_hops: Mapping[int, int], words: Words, rows_per_graph: int
) -> list[Row]:
    """Few graphs allow a deep question, so each that does gives several rows, worded anew."""
    rng = Random(seed)
    missing = dict(rows_by_hops)
    rows = []
    while wanted_hops := [hops for hops, count in missing.items() if count]:
        graph = draw_graph(rng)
        questions = deepest_questions(graph, rng.choice(PEOPLE), wanted_hops)
        if not questions:
            continue
        question = rng.choice(questions)
        for _ in range(min(rows_per_graph, missing[question.hops])):
            rows.append(worded(graph, question, words, rng))
            missing[question.hops] -= 1
            question = question.mirrored()
    return rows


def draw_graph(rng: Random) -> list[Node]:
    graph = [Node([], [0, UNREACHABLE], depth=0), Node([], [UNREACHABLE, 0], depth=0)]
    while len(graph) < NODES:
        graph.append(child_of(draw_parents(graph, rng), graph))
    return graph


def draw_parents(graph: list[Node], rng: Random) -> list[int]:
    (avoided,) = rng.choices(AVOIDED_PEOPLE, AVOIDED_WEIGHTS)
    (count,) = rng.choices(PARENT_COUNTS, PARENT_COUNT_WEIGHTS)
    weights = {
        index: 1 + DEPTH_PREFERENCE * node.depth
        for index, node in enumerate(graph)
        if avoided is None or node.hops_from[avoided] == UNREACHABLE
    }
    parents = []
    while weights and len(parents) < count:
        (parent,) = rng.choices(list(weights), list(weights.values()))
        parents.append(parent)
        del weights[parent]
    return parents


def child_of(parents: list[int], graph: list[Node]) -> Node:
    if not parents:
        return Node([], [UNREACHABLE, UNREACHABLE], depth=0)
    above = [graph[parent] for parent in parents]
    hops_from = [1 + min(node.hops_from[person] for node in above) for person in PEOPLE]
    return Node(parents, hops_from, depth=1 + min(node.depth for node in above))


def deepest_questions(graph: list[Node], person: int, wanted_hops: Iterable[int]) -> list[Question]:
    """The fair questions about a person, at the most of the wanted hops that the graph allows."""
    for hops in sorted(wanted_hops, reverse=True):
        questions = [
            Question(person, right, wrong, hops)
            for right in own_leaves(graph, person, hops)
            for wrong in own_leaves(graph, 1 - person, hops)
            if graph[right].depth == graph[wrong].depth
        ]
        if questions:
            return questions
    return []


def own_leaves(graph: list[Node], person: int, hops: int) -> list[int]:
    """The childless kinds that lie `hops` below a person, and not below the other one."""
    return [
        index
        for index, node in enumerate(graph)
        if node.hops_from[person] == hops
        and node.hops_from[1 - person] == UNREACHABLE
        and all(index not in other.parents for other in graph)
    ]


def worded(graph: list[Node], question: Question, words: Words, rng: Random) -> Row:
    names = permuted(words.names, rng)
    kinds = permuted(words.kinds, rng)
    labels = [(kinds if node.parents else names).pop() for node in graph]
    statements = []
    for node, kind in zip(graph, labels, strict=True):
        for parent in node.parents:
            subject = f"Every {labels[parent]}" if graph[parent].parents else labels[parent]
            statements.append(f"{subject} is a {kind}.")
    first, second = permuted([labels[question.right], labels[question.wrong]], rng)
    story = " ".join(permuted(statements, rng))
    prompt = f"{story} Is {labels[question.person]} a {first} or {second}?\nAnswer:"
    return Row(prompt, labels[question.right], question.hops)
