"""A user's examples, cut into parts with no prompt in common."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..data.examples import Example
from ..errors import PrismeError
from ..terminal import say

HELD_OUT = "held_out"
MIN_PROMPTS = 8
# Each small part gets this share of the prompts, up to a count and a total length of answers.
SHARE = 0.1
MAX_PROMPTS = {HELD_OUT: 500, "calibration": 1_000, "controller": 4_000}
MAX_ANSWER_CHARACTERS = 200_000


def partition(
    examples: Sequence[Example], splits: Mapping[str, list[Example]] | None = None
) -> dict[str, list[Example]]:
    """training, then `splits` or a held-out part, calibration and controller.

    Content decides, and row order does not.
    """
    groups: dict[bytes, list[Example]] = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.answer):
        groups[_key(example)].append(example)
    parts = dict(splits or {})
    scored = {_key(example) for split in parts.values() for example in split}
    if shared := [example for key in scored for example in groups.pop(key, [])]:
        say(f"{len(shared):,} examples repeat an evaluation prompt, and are not trained on")
    if len(groups) < MIN_PROMPTS:
        raise PrismeError(
            f"the data has {len(groups)} different prompts to train on; at least {MIN_PROMPTS} are "
            "needed, to keep training, calibration and held-out rows apart"
        )
    queue = [groups[key] for key in sorted(groups)]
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


def controller_and_calibration(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Two parts with no prompt in common, for an editor that is already trained."""
    keys = sorted(set(map(_key, examples)))[
        : MAX_PROMPTS["controller"] + MAX_PROMPTS["calibration"]
    ]
    if len(keys) < MIN_PROMPTS:
        raise PrismeError(f"the data has {len(keys)} different prompts; {MIN_PROMPTS} are needed")
    second = set(keys[: min(len(keys) // 2, MAX_PROMPTS["calibration"])])
    first = set(keys) - second
    return [e for e in examples if _key(e) in first], [e for e in examples if _key(e) in second]


def _key(example: Example) -> bytes:
    asked = example.prompt or example.answer
    return hashlib.sha256(
        json.dumps(asked.strip() if isinstance(asked, str) else asked).encode()
    ).digest()
