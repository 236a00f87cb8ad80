"""Register updates. Depth counts updates: swaps, copies and increments.

The last update always writes the register asked for. Earlier ones are free: if all of them lay on
the answer's path, the first alone would give it away.
"""

from random import Random

from .problem import DIGITS, NAMES, Problem

REGISTERS = 3
SWAP, COPY, INCREMENT = range(3)

# (frame, initial value, (swap, copy, increment)); an update writes `a` and reads `b`
TEMPLATES = (
    (
        "Run:{initial}{updates} out {asked}.",
        " {}: {};",
        (" swap {a} {b};", " mov {a} {b};", " inc {a};"),
    ),
    (
        "Now{initial}{updates} What does {asked} hold?",
        " {} holds {}.",
        (" Exchange {a} and {b}.", " Load {a} from {b}.", " Increase {a}."),
    ),
    (
        "At first{initial} later{updates} so {asked} has?",
        " {} has {},",
        (" {a} trades with {b},", " {a} copies {b},", " {a} gains one,"),
    ),
    (
        "Dials show{initial}{updates} Report dial {asked}.",
        " {1} on {0}.",
        (" Dials {a} and {b} switch.", " Dial {b} overwrites {a}.", " Turn {a} up one."),
    ),
    (
        "Track {asked}. State{initial} Steps{updates}",
        " [ {} {} ]",
        (" [ {a} <-> {b} ]", " [ {a} <- {b} ]", " [ {a} ++ ]"),
    ),
    (
        "Cups contain{initial}{updates} How many are in cup {asked}?",
        " {1} in {0}.",
        (" Interchange {a} with {b}.", " Make {a} match {b}.", " Drop one into {a}."),
    ),
    (
        "Final value of {asked}? Init{initial} Do{updates}",
        " {} := {} |",
        (" {a} xchg {b} |", " {a} gets {b} |", " succ {a} |"),
    ),
    (
        "Shelves store{initial}{updates} What is on shelf {asked}?",
        " {} with {}.",
        (" Flip {a} and {b}.", " Set {a} equal to {b}.", " Bump {a}."),
    ),
    (
        "Query {asked}. Memory{initial} Program{updates}",
        " ( {1} @ {0} )",
        (" ( rotate {a} {b} )", " ( {b} => {a} )", " ( incr {a} )"),
    ),
)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    names = rng.sample(NAMES, REGISTERS)
    while True:
        initial = rng.sample(DIGITS, REGISTERS)
        updates = [(rng.randrange(3), *rng.sample(range(REGISTERS), 2)) for _ in range(depth)]
        held = list(enumerate(initial))  # per register: (where its value came from, the value)
        for kind, a, b in updates:
            if kind == SWAP:
                held[a], held[b] = held[b], held[a]
            else:
                held[a] = held[b] if kind == COPY else (held[a][0], held[a][1] + 1)
        asked = rng.choice((a, b)) if kind == SWAP else a
        origin, answer = held[asked]
        if answer <= 9 and origin == turn % REGISTERS:
            break
    frame, holds, wordings = TEMPLATES[template]
    question = frame.format(
        initial="".join(holds.format(*pair) for pair in zip(names, initial, strict=True)),
        updates="".join(wordings[kind].format(a=names[a], b=names[b]) for kind, a, b in updates),
        asked=names[asked],
    )
    steps = tuple((kind, a, None if kind == INCREMENT else b) for kind, a, b in updates)
    return Problem(question, answer, tuple(initial), (tuple(initial), steps, asked))
