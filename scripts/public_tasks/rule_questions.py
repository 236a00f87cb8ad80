"""Yes-or-no questions about a theory of rules.

In ProofWriter's own questions the word "not" gives many answers away. Ours never have it, and come
in pairs: a claim that follows, and one of the same form and subject that does not.
"""

from random import Random
from typing import NamedTuple

from .rules import Claim, Rule, proof_depths
from .splits import Row, permuted


class QuestionPair(NamedTuple):
    provable: Claim
    unprovable: Claim
    depth: int  # of the provable claim's proof

    def rows(self, theory: str) -> list[Row]:
        return [
            Row(f"{theory}\nDoes this follow? {as_sentence(claim)}\nAnswer:", answer, self.depth)
            for claim, answer in ((self.provable, "yes"), (self.unprovable, "no"))
        ]


def as_sentence(claim: Claim) -> str:
    predicate = claim.predicate if claim.object else f"is {claim.predicate}"
    return f"{claim.subject} {predicate}.".capitalize()


def draw_pairs(theory: list[Rule], rng: Random) -> dict[int, QuestionPair]:
    """A pair for each depth that allows one. No claim is in two pairs."""
    depths = proof_depths(theory)
    unavailable = set(depths)
    pairs = {}
    # Deep claims are the scarce ones, so they choose their partners first.
    for claim in sorted(permuted(list(depths), rng), key=depths.__getitem__, reverse=True):
        depth = depths[claim]
        if depth in pairs or not claim.is_positive:
            continue
        if partners := sorted(lookalikes(claim, theory, is_derived=depth > 0) - unavailable):
            pairs[depth] = QuestionPair(claim, rng.choice(partners), depth)
            unavailable.add(pairs[depth].unprovable)
    return pairs


def lookalikes(claim: Claim, theory: list[Rule], is_derived: bool) -> set[Claim]:
    """Claims about the same subject, whose predicates occur in the theory as this one's does.

    A derived claim's predicate ends a rule that could apply to its subject. A stated claim's is in
    a fact. So finding the predicate in the text does not tell which claim follows.
    """
    if is_derived:
        conclusions = [rule.conclusion for rule in theory if rule.conditions]
        models = [model for model in conclusions if model.subject in (None, claim.subject)]
    else:
        models = [rule.conclusion for rule in theory if not rule.conditions]
    return {
        Claim(claim.subject, model.predicate)
        for model in models
        if model.is_positive and bool(model.object) == bool(claim.object)
    }
