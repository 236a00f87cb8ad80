"""Variable binding. Depth counts the look-ups that lead from the name asked for to a number.

Three chains of equal length are written level by level, each level in its own random order. So
neither a chain's length nor its place in the text tells the true one from the distractors.
"""

from dataclasses import dataclass
from random import Random

from .problem import DIGITS, NAMES, Problem

CHAINS = 3

# (frame, statement)
TEMPLATES = (
    ("Code:{statements} print {asked}.", " {name} = {source};"),
    ("Facts:{statements} What is {asked}?", " {name} is {source}."),
    ("We set{statements} then read {asked}.", " {name} to {source},"),
    ("Boxes start empty.{statements} Open {asked}.", " Copy {source} into {name}."),
    ("Where does {asked} lead? Links:{statements}", " ( {name} -> {source} )"),
    ("Roll call.{statements} Which number does {asked} say?", " Pupil {name} repeats {source}."),
    ("Resolve {asked} from this table:{statements}", " < {source} aka {name} >"),
    ("Notes:{statements} Tell me the value of {asked}.", " {name} equals {source}."),
    ("Trace {asked} to its number.{statements}", " From {source} comes {name};"),
)


@dataclass(frozen=True)
class Bindings:
    """Chains of assignments, and the end of one of them."""

    statements: tuple[tuple[str, int | str], ...]  # (name, a number or an earlier name)
    asked: str
    value: int
    roots: tuple[int, ...]  # every chain's number, in order of mention
    essence: tuple[int, ...]

    def render(self, statement: str) -> str:
        return "".join(statement.format(name=n, source=s) for n, s in self.statements)


def sample_bindings(rng: Random, depth: int, turn: int) -> Bindings:
    names = iter(rng.sample(NAMES, CHAINS * depth))
    values = rng.sample(DIGITS, CHAINS)
    ends: list[int | str] = list(values)
    statements, written = [], []
    for level in range(depth):
        for chain in rng.sample(range(CHAINS), CHAINS) if level else range(CHAINS):
            name = next(names)
            statements.append((name, ends[chain]))
            written.append(chain)
            ends[chain] = name
    true = turn % CHAINS
    essence = (*values, *written, true)
    return Bindings(tuple(statements), str(ends[true]), values[true], tuple(values), essence)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    bindings = sample_bindings(rng, depth, turn)
    frame, statement = TEMPLATES[template]
    question = frame.format(statements=bindings.render(statement), asked=bindings.asked)
    return Problem(question, bindings.value, bindings.roots, bindings.essence)
