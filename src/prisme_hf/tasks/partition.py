"""A user's examples, cut into parts with no prompt in common."""

import hashlib
import json
import logging
from collections import defaultdict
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

Group = list[Example]  # the copies of one prompt


def partition(
    examples: Sequence[Example],
    splits: Mapping[str, list[Example]] | None = None,
    has_labels: bool = False,
    exact_copies_only: bool = False,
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
    if has_labels:
        queue = _each_label_first(queue)
    for name in ("calibration", "controller") if splits else MAX_PROMPTS:
        parts[name] = []
        characters = 0
        for _ in range(min(MAX_PROMPTS[name], max(1, round(SHARE * len(groups))))):
            group = queue.pop()
            parts[name] += group
            characters += sum(len(example.answer) for example in group)
            if characters >= MAX_ANSWER_CHARACTERS:
                break
    return {"training": [example for group in queue for example in group], **parts}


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
