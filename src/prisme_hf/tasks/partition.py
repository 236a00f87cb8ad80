"""A user's examples, cut into parts with no prompt and no passage in common."""

import hashlib
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from ..data.examples import Example, canonical, question_key
from ..errors import PrismeError

logger = logging.getLogger(__name__)

HELD_OUT = "held_out"
MIN_PROMPTS = 8
# Each small part gets this share of the prompts, up to a count and a total length of answers.
SHARE = 0.1
MAX_PROMPTS = {HELD_OUT: 500, "calibration": 1_000, "controller": 4_000}
MAX_ANSWER_CHARACTERS = 200_000
_PASSAGE_CHARACTERS = 200  # at least
_MOST_ON_A_PASSAGE = 0.03  # of the prompts; a line that more have is an instruction

Group = list[Example]  # the copies of one prompt, or the questions about one passage


def partition(
    examples: Sequence[Example],
    splits: Mapping[str, list[Example]] | None = None,
    has_labels: bool = False,
    exact_copies_only: bool = False,
    joins_passages: bool = True,
) -> dict[str, list[Example]]:
    """training, then `splits` or a held-out part, calibration and controller.

    Content decides, and row order does not. With `has_labels`, training starts with a row of every
    label. Prompts that differ only in spaces or in how accents are encoded count as copies, unless
    `exact_copies_only` is set.
    """
    identity: Callable[[Example], object] = _order if exact_copies_only else _identity
    groups: dict[object, Group] = defaultdict(list)
    for example in sorted(examples, key=lambda example: (example.answer, _order(example))):
        groups[identity(example)].append(example)
    parts = dict(splits or {})
    scored = {identity(example) for split in parts.values() for example in split}
    if shared := [example for key in scored for example in groups.pop(key, [])]:
        logger.warning(
            f"{len(shared):,} examples repeat an evaluation prompt, and are not trained on"
        )
    if len(groups) < MIN_PROMPTS:
        raise PrismeError(
            f"the data has {len(groups)} different prompts to train on; at least {MIN_PROMPTS} are "
            "needed, to keep training, calibration and held-out rows apart"
        )
    queue = sorted(groups.values(), key=lambda group: min(map(_order, group)))
    queue = _by_passage(queue) if joins_passages else queue
    if has_labels:
        queue = _each_label_first(queue)
    for name in ("calibration", "controller") if splits else MAX_PROMPTS:
        parts[name] = []
        characters = 0
        wanted = min(MAX_PROMPTS[name], max(1, round(SHARE * len(groups))))
        while wanted > 0 and characters < MAX_ANSWER_CHARACTERS:
            group = queue.pop()
            parts[name] += group
            wanted -= len(set(map(identity, group)))
            characters += sum(len(example.answer) for example in group)
    return {"training": [example for group in queue for example in group], **parts}


def _by_passage(queue: list[Group]) -> list[Group]:
    """Join the prompts that have the same longest line, in the place of the first.

    A model that has been asked about a passage knows which of its phrases are answers.
    """
    lines = [
        [line for turn in group[0].turns() for line in (turn["content"] or "").splitlines()]
        for group in queue
    ]
    counts = Counter(line for own in lines for line in set(own) if len(line) >= _PASSAGE_CHARACTERS)
    most = _MOST_ON_A_PASSAGE * len(queue)
    joined: dict[object, Group] = defaultdict(list)
    for number, (group, own) in enumerate(zip(queue, lines, strict=True)):
        passages = (line for line in own if 0 < counts[line] <= most)
        joined[max(passages, key=len, default=number)] += group
    return list(joined.values())


def _each_label_first(queue: list[Group]) -> list[Group]:
    """The other parts are cut from the end of the queue, and a short fit reads only its start."""
    seen: set[str] = set()
    first: list[Group] = []
    rest: list[Group] = []
    for group in queue:
        labels = {canonical(example.answer) for example in group}
        (rest if labels <= seen else first).append(group)
        seen.update(labels)
    return first + rest


def controller_and_calibration(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Two parts with no prompt in common, for an editor that is already trained."""
    keys = list(dict.fromkeys(map(_identity, sorted(examples, key=_order))))
    keys = keys[: MAX_PROMPTS["controller"] + MAX_PROMPTS["calibration"]]
    if len(keys) < MIN_PROMPTS:
        raise PrismeError(f"the data has {len(keys)} different prompts; {MIN_PROMPTS} are needed")
    second = set(keys[: min(len(keys) // 2, MAX_PROMPTS["calibration"])])
    first = set(keys) - second
    return (
        [example for example in examples if _identity(example) in first],
        [example for example in examples if _identity(example) in second],
    )


def _identity(example: Example) -> str:
    return question_key(example.prompt, example.answer)


def _order(example: Example) -> bytes:
    asked = example.prompt or example.answer
    return hashlib.sha256(
        json.dumps(asked.strip() if isinstance(asked, str) else asked).encode()
    ).digest()
