"""Parses ProofWriter's templated English, and derives what follows from a theory in it."""

import re
from functools import cache
from typing import NamedTuple

PRONOUNS = ("someone", "something", "they", "it")
ATTRIBUTE = re.compile(r"(?P<subject>.+?) (?:is|are) (?P<negation>not )?(?P<attribute>\w+)")
RELATION = re.compile(
    r"(?P<subject>.+?) (?P<negation>do(?:es)? not )?"
    r"(?P<verb>chase|eat|like|need|see|visit)s? (?P<object>the .+)"
)
IF_THEN = re.compile(r"if (?P<conditions>.+) then (?P<conclusion>.+)")
ALL_ARE = re.compile(r"(?:all )?(?P<attributes>.+) (?:people|things) are (?P<conclusion>.+)")


class Claim(NamedTuple):
    subject: str | None  # None is a rule's variable
    predicate: str  # an attribute, "red", or a relation with its object, "sees the cat"
    is_positive: bool = True

    def about(self, entity: str) -> "Claim":
        """With the entity in place of the variable."""
        return Claim(self.subject or entity, self.predicate, self.is_positive)

    @property
    def object(self) -> str:
        """Empty for an attribute."""
        return self.predicate.partition(" ")[2]


class Rule(NamedTuple):
    conditions: tuple[Claim, ...]  # a fact has none
    conclusion: Claim


def parse_theory(text: str) -> list[Rule]:
    return [parse_rule(sentence) for sentence in text.split(". ")]


@cache
def parse_rule(sentence: str) -> Rule:
    text = sentence.lower().removesuffix(".")
    if match := ALL_ARE.fullmatch(text):
        attributes = tuple(Claim(None, word) for word in match["attributes"].split(", "))
        return Rule(attributes, parse_claim(match["conclusion"]))
    if match := IF_THEN.fullmatch(text):
        return Rule(parse_conditions(match["conditions"]), parse_claim(match["conclusion"]))
    return Rule((), parse_claim(text))


def parse_conditions(text: str) -> tuple[Claim, ...]:
    """In "Bob is red and not cold", the second condition takes the subject of the first."""
    conditions = []
    subject = None
    for clause in text.split(" and "):
        conditions.append(parse_claim(clause, implied_subject=subject))
        subject = conditions[-1].subject
    return tuple(conditions)


def parse_claim(text: str, implied_subject: str | None = None) -> Claim:
    if match := ATTRIBUTE.fullmatch(text):
        predicate = match["attribute"]
    elif match := RELATION.fullmatch(text):
        predicate = f"{match['verb']}s {match['object']}"
    else:
        return Claim(implied_subject, text.removeprefix("not "), not text.startswith("not "))
    subject = None if match["subject"] in PRONOUNS else match["subject"]
    return Claim(subject, predicate, is_positive=not match["negation"])


def entities_of(theory: list[Rule]) -> set[str]:
    claims = [claim for rule in theory for claim in (*rule.conditions, rule.conclusion)]
    return {entity for claim in claims for entity in (claim.subject, claim.object) if entity}


def proof_depths(theory: list[Rule]) -> dict[Claim, int]:
    """Every claim that follows, with the fewest rounds of rules that prove it. Facts have 0.

    The world is open: a negative condition must be proved like any other.
    """
    entities = entities_of(theory)
    instances = [
        Rule(tuple(claim.about(entity) for claim in rule.conditions), rule.conclusion.about(entity))
        for rule in theory
        if rule.conditions
        for entity in entities
    ]
    depths = {rule.conclusion: 0 for rule in theory if not rule.conditions}
    depth = 0
    while True:
        depth += 1
        proved = {
            rule.conclusion
            for rule in instances
            if rule.conclusion not in depths and all(claim in depths for claim in rule.conditions)
        }
        if not proved:
            return depths
        # Sort, because callers sample from the result and a set's order differs between runs.
        depths.update((claim, depth) for claim in sorted(proved))
