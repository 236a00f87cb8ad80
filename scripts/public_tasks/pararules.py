"""Theories recombined from ParaRules' crowd-written sentences (Clark et al. 2020).

The source says which templated sentences each crowd-written one stands for. So every theory can be
solved by the reasoner, and worded in both ways. A third of the sentences is kept for `test`.
"""

import re
from collections.abc import Iterator
from functools import cache
from random import Random
from typing import Any, NamedTuple

from .rule_questions import QuestionPair, draw_pairs
from .rules import parse_rule, parse_theory
from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, permuted

# Later commits lack the data.
RECKONING = Repository("eric11eca/reckoning-metakg", "461f037f092b3af4a9084d2af9ac98f44622ea99")
NAMES = ("Alan", "Bob", "Charlie", "Dave", "Eric", "Fred", "Gary", "Harry")
ANY_NAME = re.compile("|".join([*NAMES, "Bod"]))  # the source once misspells Bob
NAME_SLOT = "@"
DEPTHS = range(5)
PEOPLE_COUNTS = (3, 4)
RULE_COUNTS = (6, 7)


class Passage(NamedTuple):
    """One meaning in two wordings."""

    crowd: str
    templated: str

    def naming(self, name: str) -> "Passage":
        return Passage(self.crowd.replace(NAME_SLOT, name), self.templated.replace(NAME_SLOT, name))


class Sentences(NamedTuple):
    descriptions: list[Passage]  # each of one person
    rules: list[Passage]


class Problem(NamedTuple):
    theory: Passage
    questions: QuestionPair


def build_crowd_worded(sources: Sources) -> Splits:
    return worded_splits(problems_by_split(sources), "crowd")


def build_templated(sources: Sources) -> Splits:
    return worded_splits(problems_by_split(sources), "templated")


def build_with_unseen_dev(sources: Sources) -> Splits:
    """For development: `dev` has sentences that `train` lacks, and neither has those of `test`."""
    _, seen = a_third_and_the_rest(read_sentences(sources))
    held_out, trained = a_third_and_the_rest(seen)
    problems = {
        "dev": draw_problems("dev", held_out, per_depth=60),
        "train": draw_problems("train", trained, per_depth=1000),
    }
    return worded_splits(problems, "crowd")


def worded_splits(by_split: dict[str, list[Problem]], wording: str) -> Splits:
    splits: dict[str, list[Row]] = {}
    for split, problems in by_split.items():
        splits[split] = []
        for problem in problems:
            splits[split] += problem.questions.rows(getattr(problem.theory, wording))
    return disjoint(splits, permuted)


@cache
def problems_by_split(sources: Sources) -> dict[str, list[Problem]]:
    unseen, seen = a_third_and_the_rest(read_sentences(sources))
    return {
        "test": draw_problems("test", unseen, per_depth=60),
        "test_seen": draw_problems("test_seen", seen, per_depth=60),
        "dev": draw_problems("dev", seen, per_depth=30),
        "train": draw_problems("train", seen, per_depth=1000),
    }


def a_third_and_the_rest(sentences: Sentences) -> tuple[Sentences, Sentences]:
    third = Sentences(*(group[::3] for group in sentences))
    rest = Sentences(*([s for n, s in enumerate(group) if n % 3] for group in sentences))
    return third, rest


def read_sentences(sources: Sources) -> Sentences:
    records = sources.json_lines(RECKONING, "data/proofwriter_owa_natlang/dev.jsonl")
    by_wording: dict[str, Passage] = {}
    for record in permuted(records):
        for sentence in sentences_of(record):
            by_wording.setdefault(sentence.crowd, sentence)
    sentences = sorted(by_wording.values())
    rules = [sentence for sentence in sentences if sentence.templated.startswith("If")]
    descriptions = [sentence for sentence in sentences if sentence not in rules]
    return Sentences(permuted(descriptions), permuted(rules))


def sentences_of(record: dict[str, Any]) -> Iterator[Passage]:
    """With a slot in place of each name."""
    templates = record["triples"] | record["rules"]
    for sentence_id, crowd in record["sentences"].items():
        parts = [part for part, target in record["mappings"].items() if target == sentence_id]
        templated = " ".join(sorted(templates[part]["text"] for part in parts))
        yield Passage(ANY_NAME.sub(NAME_SLOT, crowd), ANY_NAME.sub(NAME_SLOT, templated))


def draw_problems(seed: str, sentences: Sentences, per_depth: int) -> list[Problem]:
    rng = Random(seed)
    problems = []
    for depth in reversed(DEPTHS):
        problems += [draw_problem(sentences, depth, rng) for _ in range(per_depth)]
    return problems


def draw_problem(sentences: Sentences, depth: int, rng: Random) -> Problem:
    """A random theory seldom has a deep proof, so this one is drawn around a chain of rules."""
    while True:
        people = rng.sample(sentences.descriptions, rng.choice(PEOPLE_COUNTS))
        chain = draw_chain(people[0], sentences.rules, depth, rng)
        if chain is None:
            continue
        spare_rules = [rule for rule in sentences.rules if rule not in chain]
        rules = chain + rng.sample(spare_rules, rng.choice(RULE_COUNTS) - depth)
        theory = assemble_theory(people, rules, rng)
        pairs = draw_pairs(parse_theory(theory.templated), rng)
        if depth in pairs:  # the other rules may have cut the chain's proof short
            return Problem(theory, pairs[depth])


def draw_chain(
    person: Passage, rules: list[Passage], length: int, rng: Random
) -> list[Passage] | None:
    """Rules that each add an attribute to the person, and need the one that was added last."""
    known = {fact.conclusion.predicate for fact in parse_theory(person.templated)}
    newest = set(known)
    chain = []
    for _ in range(length):
        candidates = [rule for rule in rules if continues_chain(rule, known, newest)]
        if not candidates:
            return None
        chain.append(rng.choice(candidates))
        newest = {parse_rule(chain[-1].templated).conclusion.predicate}
        known |= newest
    return chain


def continues_chain(sentence: Passage, known: set[str], newest: set[str]) -> bool:
    rule = parse_rule(sentence.templated)
    needed = {condition.predicate for condition in rule.conditions}
    return needed <= known and bool(needed & newest) and rule.conclusion.predicate not in known


def assemble_theory(people: list[Passage], rules: list[Passage], rng: Random) -> Passage:
    """The people, named, and then the rules, each in a random order."""
    people = permuted(people, rng)
    names = rng.sample(NAMES, max(PEOPLE_COUNTS))
    sentences = [person.naming(name) for person, name in zip(people, names, strict=False)]
    sentences += permuted(rules, rng)
    return Passage(
        crowd=" ".join(sentence.crowd for sentence in sentences),
        templated=" ".join(sentence.templated for sentence in sentences),
    )
