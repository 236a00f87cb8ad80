"""Whether a task's answers form a closed set, which a model then need only choose from."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from ..data.columns import CLASS_COLUMNS
from ..data.examples import TURN_MARKS, Example, canonical

MAX_LABELS = 1000
_FEWEST_ROWS_A_LABEL = 3  # on average
# The share of rows whose answer occurs once estimates how often a new row has a new answer.
_MOST_SEEN_ONCE = 0.05
_SAMPLE = 200  # prompts that are searched for answers


def closed_set(examples: Sequence[Example], column: str | None = None) -> tuple[str, ...]:
    """The answers as they are trained, in order; or none. `column` is the one that held them."""
    has_more = any(set(e.answer_fields or ()) - set(TURN_MARKS) for e in examples)  # such as calls
    if has_more or not all(e.prompt and e.answer.strip() for e in examples):
        return ()
    # A row that is repeated is no sign that its answer will come again.
    distinct = list({(str(e.prompt), canonical(e.answer)): e for e in examples}.values())
    counts = Counter(canonical(example.answer) for example in distinct)
    seen_once = sum(count == 1 for count in counts.values())
    if not 2 <= len(counts) <= min(MAX_LABELS, len(distinct) / _FEWEST_ROWS_A_LABEL):
        return ()
    if seen_once > _MOST_SEEN_ONCE * len(distinct):
        return ()
    if _are_quantities(counts, column) or _are_copied(distinct[:_SAMPLE]):
        return ()
    # Of a label's spellings, which differ in white space or accents' encoding,
    # the commonest comes last and stays.
    spellings = reversed(Counter(example.answer for example in distinct).most_common())
    as_trained = {canonical(answer): answer for answer, _ in spellings}
    return tuple(as_trained[label] for label in sorted(as_trained))


def extended(
    earlier: tuple[str, ...], examples: Sequence[Example], column: str | None
) -> tuple[str, ...]:
    """The closed set of a model that knew the `earlier` labels, once it has learned `examples`."""
    labels = {canonical(label): label for label in earlier}
    new = [example for example in examples if canonical(example.answer) not in labels]
    closed = closed_set(examples, column)
    # A classifier that learns a few more labels stays one, though their rows alone would not do.
    added = {canonical(example.answer): example.answer for example in new}
    has_few_more = len(added) <= len(earlier) <= MAX_LABELS - len(added)
    is_classifier = has_few_more and column in CLASS_COLUMNS and all(added)
    if not examples or (new and not (closed or is_classifier)):
        return ()
    labels = added | {canonical(label): label for label in closed} | labels
    return tuple(labels[name] for name in sorted(labels))


def _are_quantities(answers: Collection[str], column: str | None) -> bool:
    """A sum or a count repeats too, but the next row's may be larger than any before."""
    are_classes = column in CLASS_COLUMNS or set(answers) == {"0", "1"}
    numbers = sum(bool(re.match(r"\W*\d", answer)) for answer in answers)
    return not are_classes and numbers > len(answers) / 2


def _are_copied(examples: Sequence[Example]) -> bool:
    """Whether most answers stand in their own prompt, and not as options that every prompt has."""
    prompts = [" ".join(turn["content"] for turn in example.turns()) for example in examples]
    copied = 0
    for answer in {example.answer.strip() for example in examples}:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(answer)}(?![a-z0-9])", re.IGNORECASE)
        has_it = [bool(word.search(prompt)) for prompt in prompts]
        if sum(has_it) < 0.9 * len(prompts):
            own = (example.answer.strip() == answer for example in examples)
            copied += sum(map(all, zip(has_it, own, strict=True)))
    return copied > len(examples) / 2
