"""Multi-step arithmetic. Depth counts operations.

Asking for the last digit keeps answers short and uniform, and lets every operation change them.
"""

from random import Random

from .problem import DIGITS, NAMES, Problem

# Six subtractions cannot take a start below zero. Two-digit starts and a name give the
# one-operation cells 15,400 texts each, three times what all splits need together.
STARTS = range(30, 100)
CHANGES = (-5, -4, -3, -2, -1, 1, 2, 3, 4, 5)

# (frame, addition, subtraction)
TEMPLATES = (
    ("Let {name} = {start}{steps}. Last digit?", " + {}", " - {}"),
    ("Start {name} at {start}.{steps} Its final digit?", " Add {}.", " Subtract {}."),
    ("Team {name} had {start}{steps}. Its score ends in?", ", won {}", ", lost {}"),
    (
        "Which digit ends the floor of lift {name}? From {start} it goes{steps} and stops.",
        " {} up,",
        " {} down,",
    ),
    ("int {name} = {start};{steps} return {name} % 10;", " {name} += {};", " {name} -= {};"),
    ("Tank {name} holds {start} litres.{steps} The units digit now?", " Pour in {}.", " Drain {}."),
    (
        "Give the ones place of account {name}: opened {start}{steps}.",
        " | credit {}",
        " | debit {}",
    ),
    (
        "The counter {name} reads {start}.{steps} Its rightmost figure?",
        " Raise it by {}.",
        " Lower it by {}.",
    ),
    ("Modulo ten, what is stock {name}? Initially {start}{steps}.", " / bought {}", " / sold {}"),
)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    name, answer = rng.choice(NAMES), turn % 10
    changes = tuple(rng.choice(CHANGES) for _ in range(depth))
    start = rng.choice(STARTS[(answer - sum(changes)) % 10 :: 10])
    frame, add, subtract = TEMPLATES[template]
    steps = "".join((add if by > 0 else subtract).format(abs(by), name=name) for by in changes)
    mentioned = (*divmod(start, 10), *map(abs, changes))
    # Any digit can be the answer; the unmentioned ones sit between the first and last mention.
    others = [digit for digit in DIGITS if digit not in (mentioned[0], mentioned[-1])]
    return Problem(
        question=frame.format(name=name, start=start, steps=steps),
        answer=answer,
        candidates=(mentioned[0], *others, mentioned[-1]),
        essence=(start, changes),
    )
