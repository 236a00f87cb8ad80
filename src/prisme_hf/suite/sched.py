"""Selection under a budget and an exclusion. Depth counts the jobs beyond the first two.

The answer is the best-paying job that costs no more than the limit and is not excluded.
"""

from random import Random

from .problem import NAMES, Problem

# (frame, job)
TEMPLATES = (
    ("Jobs:{jobs} Best within {limit}h, not {banned}?", " {name} {cost}h {pay}pts,"),
    ("Cost, gain, id:{jobs} max gain, cap {limit}, skip {banned}.", " {cost} {pay} {name};"),
    (
        "Trips:{jobs} Most fun in {limit} days without {banned}?",
        " Fun {pay} at {name} {cost} days.",
    ),
    (
        "You can lift {limit} kg and must leave {banned}. Take the dearest bag.{jobs}",
        " Bag {name} is worth {pay} and weighs {cost}.",
    ),
    (
        "argmax value where size <= {limit} and key != {banned} in{jobs}",
        " [ value {pay} key {name} size {cost} ]",
    ),
    (
        "Menu:{jobs} With {limit} coins and no {banned}, which is tastiest?",
        " dish {name} costs {cost} and rates {pay};",
    ),
    (
        "Pick the top score, excluding {banned}, with load at most {limit}.{jobs}",
        " < score {pay} load {cost} unit {name} >",
    ),
    (
        "Offers:{jobs} Budget {limit}, and forget {banned}. Highest yield?",
        " {name} yields {pay} for {cost};",
    ),
    (
        "Omit {banned}, walk up to {limit} miles, and find the best view.{jobs}",
        " Trail {name}: {cost} miles, view {pay}.",
    ),
)


def sample(rng: Random, template: int, depth: int, turn: int) -> Problem:
    count = depth + 2
    names = rng.sample(NAMES, count)
    pays = rng.sample(range(1, 10), count)
    affordable: list[int] = []
    while not 2 <= len(affordable) < count:  # the limit rules a job out, and leaves a choice
        costs = [rng.randint(1, 9) for _ in names]
        limit = rng.randint(3, 7)
        affordable = [job for job in range(count) if costs[job] <= limit]
    affordable.sort(key=pays.__getitem__, reverse=True)
    # Half of the exclusions hit the best job, so that ignoring them scores no better than a coin.
    others = [job for job in range(count) if job != affordable[0]]
    banned = affordable[0] if rng.random() < 0.5 else rng.choice(others)
    best = next(job for job in affordable if job != banned)
    order = [job for job in range(count) if job != best]
    order.insert(turn % count, best)
    frame, wording = TEMPLATES[template]
    jobs = "".join(wording.format(name=names[j], cost=costs[j], pay=pays[j]) for j in order)
    question = frame.format(jobs=jobs, limit=limit, banned=names[banned])
    essence = (tuple((costs[j], pays[j], j == banned) for j in order), limit)
    return Problem(question, names[best], tuple(names[j] for j in order), essence)
