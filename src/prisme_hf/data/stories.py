"""Whether a task's rows are stories, and of what kind. That decides how the marks train."""

import re
from collections.abc import Callable, Sequence

from .examples import Example
from .sentences import sentences_of, units

_SAMPLED_ROWS = 200
_FEWEST_SENTENCES = 4  # two facts, a question and a cue
_MANY_SENTENCES = 10
_LONGEST_ANSWER = 48  # characters
_MANY_WORDS = 150  # in the sample; a hundred sentences by people have over 200, and templates 80


def are_stories(examples: Sequence[Example]) -> bool:
    """Whether most rows may hold a chain of facts, and ask only for where it leads."""
    return _holds_for_most(_is_story, examples)


def are_long(examples: Sequence[Example]) -> bool:
    """Whether most rows have room for a long chain, and for facts that are no part of it."""
    return _holds_for_most(lambda row: _sentences_in(row) >= _MANY_SENTENCES, examples)


def are_copied(examples: Sequence[Example]) -> bool:
    """Whether most answers are in their prompts' own words."""
    return _holds_for_most(_is_copied, examples)


def are_sums(examples: Sequence[Example]) -> bool:
    """Whether most answers are a number, which may have to be worked out from the prompt's."""
    return _holds_for_most(_may_be_a_sum, examples)


def are_freely_worded(examples: Sequence[Example]) -> bool:
    """Whether they have more words than templates would, apart from names and numbers."""
    words = {word for example in _sample(examples) for word in _words(_request(example))}
    return sum(word.isalpha() and word == word.lower() for word in words) >= _MANY_WORDS


def _sample(examples: Sequence[Example]) -> Sequence[Example]:
    return examples[:: 1 + len(examples) // _SAMPLED_ROWS]


def _holds_for_most(holds: Callable[[Example], bool], examples: Sequence[Example]) -> bool:
    sample = _sample(examples)
    return 2 * sum(map(holds, sample)) >= len(sample)


def _is_story(example: Example) -> bool:
    """Several sentences; and an answer of a word or two, or a short one in the prompt's words."""
    answer = example.answer
    is_short = len(answer) <= _LONGEST_ANSWER and (len(answer.split()) <= 2 or _is_copied(example))
    return is_short and _sentences_in(example) >= _FEWEST_SENTENCES


def _may_be_a_sum(example: Example) -> bool:
    has_terms = len(re.findall(r"\d+", _request(example))) >= 2
    return example.answer.strip().isdecimal() and has_terms and not _is_copied(example)


def _sentences_in(example: Example) -> int:
    return len(sentences_of(_request(example)))


def _is_copied(example: Example) -> bool:
    return _words(example.answer) <= _words(_request(example))


def _words(text: str) -> set[str]:
    return {text[start:end] for start, end in units(text)} - {",", "."}


def _request(example: Example) -> str:
    return example.turns()[-1]["content"] if example.prompt else ""
