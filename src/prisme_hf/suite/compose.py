"""A binding chain that feeds an arithmetic expression. Depth counts the chain's length.

Never trained on. Each template joins the statements of `bind` to the question of `arith`.
"""

from random import Random

from . import bind
from .problem import Problem

FRAMES = (
    "Code:{statements} Let sum = {asked} + {addend}. Last digit?",
    "Facts:{statements} Start at {asked}. Add {addend}. Its final digit?",
    "We set{statements} then had {asked}, won {addend}. The score ends in?",
    "Boxes start empty.{statements} Go {addend} up from {asked}. Which digit ends the floor?",
    "Follow the links, then return ( {asked} + {addend} ) % 10. Links:{statements}",
)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    bindings = bind.sample_bindings(rng, depth, turn)
    addend = rng.randint(1, 5)
    statements = bindings.render(bind.TEMPLATES[template][1])
    return Problem(
        question=FRAMES[template].format(
            statements=statements, asked=bindings.asked, addend=addend
        ),
        answer=(bindings.value + addend) % 10,
        candidates=tuple((root + addend) % 10 for root in bindings.roots),
        essence=(bindings.essence, addend),
    )
