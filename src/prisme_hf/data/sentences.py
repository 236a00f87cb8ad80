"""Where the sentences and the words of a text are."""

import re
from collections.abc import Iterator

from .examples import UNSPACED

_ABBREVIATIONS = ("Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "Sr", "vs", r"\.[A-Za-z]")
_UNLESS_ABBREVIATED = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
_BREAK = re.compile(rf"(?<=[.!?;]){_UNLESS_ABBREVIATED}\s|\n|(?<=[。！？；])")  # noqa: RUF001
_UNIT = re.compile(rf"[^\W\d_{UNSPACED}]+|\d+|\S")


def units(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each run of letters, run of digits, and other character."""
    return (match.span() for match in _UNIT.finditer(text))


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """The start and end of each, without the space round it. A line break ends one too."""
    spans = []
    start = 0
    for end in [*(match.end() for match in _BREAK.finditer(text)), len(text)]:
        piece = text[start:end]
        if sentence := piece.strip():
            first = start + len(piece) - len(piece.lstrip())
            spans.append((first, first + len(sentence)))
        start = end
    return spans


def sentences_of(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]
