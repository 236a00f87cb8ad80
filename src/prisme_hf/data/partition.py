"""A user's examples, cut into four parts with no prompt in common."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence

from ..errors import PrismeError
from ..terminal import say
from .examples import Example

MIN_PROMPTS = 8
# Each small part gets this share of the prompts, up to a count and a total length of answers.
SHARE = 0.1
MAX_PROMPTS = {"held-out": 500, "calibration": 1_000, "controller": 4_000}
MAX_ANSWER_CHARACTERS = 200_000


def partition(
    examples: Sequence[Example], held_out: Sequence[Example] | None = None
) -> dict[str, list[Example]]:
    """training, controller, calibration and held-out. Content decides, and row order does not."""
    groups: dict[bytes, list[Example]] = defaultdict(list)
    for example in sorted(examples, key=lambda example: example.answer):
        groups[_key(example)].append(example)
    parts = {}
    if held_out is not None:
        parts["held-out"] = list(held_out)
        if shared := [e for key in set(map(_key, held_out)) for e in groups.pop(key, [])]:
            say(f"{len(shared):,} examples repeat an evaluation prompt, and are not trained on")
    if len(groups) < MIN_PROMPTS:
        raise PrismeError(
            f"the data has {len(groups)} different prompts to train on; at least {MIN_PROMPTS} are "
            "needed, to keep training, calibration and held-out rows apart"
        )
    queue = [groups[key] for key in sorted(groups)]
    for name in (name for name in MAX_PROMPTS if name not in parts):
        parts[name], characters = [], 0
        for _ in range(min(MAX_PROMPTS[name], max(1, round(SHARE * len(groups))))):
            parts[name] += (group := queue.pop())
            if (
                characters := characters + sum(len(e.answer) for e in group)
            ) >= MAX_ANSWER_CHARACTERS:
                break
    return {"training": [example for group in queue for example in group], **parts}


def _key(example: Example) -> bytes:
    asked = example.prompt or example.answer
    return hashlib.sha256(
        json.dumps(asked.strip() if isinstance(asked, str) else asked).encode()
    ).digest()
