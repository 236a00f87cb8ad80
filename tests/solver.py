"""Solves suite items from their text alone. It shares nothing with the generators."""

import re

NAME = r"\b[b-hjkmnp-z]\b"
TRAITS = r"\b(?:red|blue|green|pink|black|white|grey|brown|gold|purple|cat|dog|fox|hen|cow|pig|bird|fish|rat|horse)\b"  # noqa: E501


def _first(text, *patterns):
    return next(found[1] for pattern in patterns if (found := re.search(pattern, text)))


def arith(text):
    start = re.search(r"\d\d", text)
    rest = text[start.end() :].replace("% 10", "")
    up = re.findall(r"(?:\+=?|Add|won|Pour in|credit|Raise it by|bought) (\d)|(\d) up", rest)
    down = re.findall(r"(?:-=?|Subtract|lost|Drain|debit|Lower it by|sold) (\d)|(\d) down", rest)
    total = int(start[0]) + sum(int(a or b) for a, b in up) - sum(int(a or b) for a, b in down)
    assert total >= 0
    return [str(total % 10)], len(up) + len(down)


def chains(text):
    """Each name's value, and the look-ups that it takes."""
    pairs = re.findall(rf"({NAME}) (?:=|is|to|->|repeats|equals) (\w)\b", text)
    pairs += [
        (name, source) for source, name in re.findall(r"\b(\w) (?:into|aka|comes) (\w)", text)
    ]
    known = {}
    for name, source in pairs:
        assert name not in known
        known[name] = (source, 1) if source.isdigit() else (known[source][0], known[source][1] + 1)
    return known


def bind(text):
    value, depth = chains(text)[
        _first(text, r"(?:print|What is|read|Open|does|Resolve|value of|Trace) (\w)\b")
    ]
    return [value], depth


def compose(text):
    forward = re.search(rf"({NAME})(?: \+|\. Add|, won) (\d)", text)
    name, addend = (
        forward.groups() if forward else re.search(r"Go (\d) up from (\w)", text).groups()[::-1]
    )
    value, depth = chains(text)[name]
    return [str((int(value) + int(addend)) % 10)], depth


def fsm(text):
    held = {n: int(v) for n, v in re.findall(rf"({NAME})(?::| holds| has| :=| with)? (\d)", text)}
    held |= {n: int(v) for v, n in re.findall(r"(\d) (?:on|in|@) (\w)", text)}
    rules = {
        "swap": [
            r"(?:swap|rotate) (\w) (\w)",
            r"Exchange (\w) and (\w)",
            r"(\w) trades with (\w)",
            r"(?:Dials|Flip) (\w) and (\w)",
            r"(\w) (?:<->|xchg) (\w)",
            r"Interchange (\w) with (\w)",
        ],
        "copy": [
            r"mov (\w) (\w)",
            r"Load (\w) from (\w)",
            r"(\w) (?:copies|<-|match|gets|equal to) (\w)",
        ],
        "push": [r"(\w) (?:overwrites|=>) (\w)"],
        "add": [
            r"(?:inc|Increase|into|succ|Bump|incr) (\w)",
            r"(\w) gains one",
            r"Turn (\w) up",
            r"(\w) \+\+",
        ],
    }
    updates = [
        (m.start(), kind, m.groups())
        for kind, patterns in rules.items()
        for p in patterns
        for m in re.finditer(p, text)
    ]
    for _, kind, names in sorted(updates):
        a, b = names[0], names[-1]
        if kind == "swap":
            held[a], held[b] = held[b], held[a]
        elif kind == "push":
            held[b] = held[a]
        else:
            held[a] = held[b] + (kind == "add")
    asked = _first(
        text, r"\b(?:out|What does|so|Report dial|Track|cup|value of|shelf|Query) (\w)\b"
    )
    return [str(held[asked])], len(updates)


def excl(text):
    clauses = re.split(r"[.;()]", text)
    items = {name[0]: set(re.findall(TRAITS, c)) for c in clauses if (name := re.findall(NAME, c))}
    banned = [trait for c in clauses if not re.search(NAME, c) for trait in re.findall(TRAITS, c)]

    def left(constraints):
        return [name for name, traits in items.items() if not traits & set(constraints)]

    for dropped in banned:
        assert len(left(set(banned) - {dropped})) > 1, "every constraint is needed"
    return left(banned), len(banned)


def sched(text):
    name, cost, pay = r"(?P<name>[a-z])", r"(?P<cost>\d)", r"(?P<pay>\d)"
    wordings = (
        f"{name} {cost}h {pay}pts",
        f"{cost} {pay} {name};",
        f"Fun {pay} at {name} {cost} days",
        f"Bag {name} is worth {pay} and weighs {cost}",
        f"value {pay} key {name} size {cost}",
        f"dish {name} costs {cost} and rates {pay}",
        f"score {pay} load {cost} unit {name}",
        f"{name} yields {pay} for {cost}",
        f"Trail {name}: {cost} miles, view {pay}",
    )
    jobs = [job for wording in wordings for job in re.finditer(wording, text)]
    limit = _first(text, r"(?:within|cap|fun in|lift|<=|With|at most|Budget|up to) (\d)")
    banned = _first(text, r"(?:not|skip|without|leave|!=|no|excluding|forget|Omit) (\w)\b")
    allowed = [job for job in jobs if job["cost"] <= limit and job["name"] != banned]
    most = max(job["pay"] for job in allowed)
    return [job["name"] for job in allowed if job["pay"] == most], len(jobs) - 2


def solve(family, prompt):
    """Every answer that the text allows, and the depth that it took."""
    return globals()[family](prompt.removesuffix(" Answer:"))
