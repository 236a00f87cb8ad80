"""Conjunctive constraints. Depth counts constraints, and each rules out one distractor.

Constraints are negative and no two items share a trait. With positive ones, a distractor for each
constraint would make the answer the most typical item, found without reading the question.
"""

from random import Random

from .problem import NAMES, Problem

COLOURS = ("red", "blue", "green", "pink", "black", "white", "grey", "brown", "gold", "purple")
KINDS = ("cat", "dog", "fox", "hen", "cow", "pig", "bird", "fish", "rat", "horse")

# (frame, item, constraint, what joins constraints)
TEMPLATES = (
    ("Pets:{items} Which is{constraints}?", " {colour} {kind} {name}.", " not {}", " and"),
    ("List:{items} drop{constraints}; keep?", " {name} {colour} {kind};", " {}", ""),
    ("I see{items} Avoid{constraints}. Who is left?", " {kind} {name} in {colour}.", " {}", ","),
    (
        "Name the toy that is{constraints}.{items}",
        " Toy {name} is a {kind}, painted {colour}.",
        " no {}",
        ",",
    ),
    (
        "SELECT id FROM{items} WHERE{constraints};",
        " ( {kind}, {colour}, {name} )",
        " NOT {}",
        " AND",
    ),
    (
        "The zoo keeps{items} Rule out{constraints}. Which tag remains?",
        " one {colour} {kind} tagged {name}.",
        " {}",
        " or",
    ),
    (
        "Find the row without{constraints}. Rows:{items}",
        " {kind} / {name} / {colour};",
        " {}",
        " &",
    ),
    (
        "On the farm:{items} Ignore{constraints}. Who stays?",
        " {name} the {colour} {kind};",
        " every {}",
        " plus",
    ),
    (
        "Choose the card lacking{constraints}. Deck:{items}",
        " ( {colour} - {name} - {kind} )",
        " {}",
        " nor",
    ),
)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    count = depth + 1
    names = rng.sample(NAMES, count)
    traits = tuple(zip(rng.sample(COLOURS, count), rng.sample(KINDS, count), strict=True))
    kept = turn % count
    ruled_out = rng.sample([index for index in range(count) if index != kept], depth)
    banned = tuple(rng.choice(traits[index]) for index in ruled_out)
    frame, item, constraint, joiner = TEMPLATES[template]
    question = frame.format(
        items="".join(
            item.format(name=name, colour=colour, kind=kind)
            for name, (colour, kind) in zip(names, traits, strict=True)
        ),
        constraints=joiner.join(map(constraint.format, banned)),
    )
    return Problem(question, names[kept], tuple(names), (traits, banned))
