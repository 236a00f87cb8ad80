"""Whether a task's answers are spans of their prompts."""

import re
from collections import Counter
from collections.abc import Sequence

from ..data.examples import TURN_MARKS, Example, canonical
from ..data.sentences import units
from ..model.pointer import OTHER_ANSWERS

# The share of answers that must be spans, or among the few others. Published data has answers that
# its text words differently, and no small model writes those anyway.
_LEAST_COVERED = 0.85
_LEAST_COPIED = 0.5
_LEAST_OF_ANOTHER = 0.005  # the share of rows that makes an answer one of the few others
_SAMPLE = 2000


def is_copied(example: Example) -> bool:
    answer = canonical(example.answer)
    prompt = canonical("\n".join(turn["content"] for turn in example.turns()))
    if not answer or answer not in prompt:
        return False
    starts, ends = zip(*units(prompt), strict=True)
    return any(prompt.startswith(answer, at) and at + len(answer) in ends for at in starts)


def answers_beside_spans(examples: Sequence[Example]) -> tuple[str, ...] | None:
    """The few answers, such as yes and no, that are not copied. None if this is no span task."""
    examples = examples[:_SAMPLE]
    has_more = any(set(e.answer_fields or ()) - set(TURN_MARKS) for e in examples)  # such as calls
    if has_more or not examples or not all(example.prompt for example in examples):
        return None
    rest = Counter(example.answer for example in examples if not is_copied(example))
    fewest = max(2, _LEAST_OF_ANOTHER * len(examples))
    others = [
        answer
        for answer, count in rest.most_common(OTHER_ANSWERS)
        if count >= fewest and not re.search(r"\d", answer)  # a new row may need a new number
    ]
    copied = len(examples) - rest.total()
    covered = copied + sum(rest[answer] for answer in others)
    is_span_task = copied >= _LEAST_COPIED * len(examples) and covered >= _LEAST_COVERED * len(
        examples
    )
    return tuple(sorted(others)) if is_span_task else None
