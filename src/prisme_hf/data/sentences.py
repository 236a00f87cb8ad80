"""Where the sentences and the words of a text are."""

import re
from collections import Counter
from collections.abc import Iterator

from .examples import UNSPACED

_BREAK = re.compile(
    r"""(?<=[.!?;])\s
    | (?<=\.["”)])\s(?=[A-Z])
    | \n
    | (?<=[。！？；])""",  # noqa: RUF001
    re.VERBOSE,
)
# With the space after it. Some are abbreviations only before a number, or before a small letter.
_ABBREVIATION = re.compile(
    r"""\b(Mr|Mrs|Ms|Dr|Prof|Hon|Rev|St|Mt|Jr|Sr|vs|\.[A-Za-z])\.[^\S\n]
    | \b(No|Vol|ca?|b|d)\.[^\S\n](?=\d)
    | \b(Inc|Ltd|Co|Corp|Bros|etc)\.[^\S\n](?![A-Z])""",
    re.VERBOSE,
)
_OPENING_WORDS = "The|This|In|It|Its|He|His|She|Her|They|After"  # as after "World War I."
_INITIALS = re.compile(rf"\b(?:([A-Z]\w+) )?((?:[A-Zv]\. (?!(?:{_OPENING_WORDS})\b))+)")
_LETTERED = re.compile(r"\b([A-Z]\w+) ([A-Z])\b")
_UNIT = re.compile(rf"[^\W\d_{UNSPACED}]+|\d+|\S")


def units(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each run of letters, run of digits, and other character."""
    return (match.span() for match in _UNIT.finditer(text))


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """The start and end of each, without the space round it. A line break ends one too."""
    inside = {*(match.end() for match in _ABBREVIATION.finditer(text)), *_after_initials(text)}
    ends = [match.end() for match in _BREAK.finditer(text) if match.end() not in inside]
    spans = []
    start = 0
    for end in [*ends, len(text)]:
        piece = text[start:end]
        if sentence := piece.strip():
            first = start + len(piece) - len(piece.lstrip())
            spans.append((first, first + len(sentence)))
        start = end
    return spans


def sentences_of(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]


def _after_initials(text: str) -> Iterator[int]:
    """The offset that follows each, as in "John F. Kennedy" and "J. K. Rowling".

    A letter can also be a name, which does end a sentence: after a small word, as in "left of B.",
    or after a word that the text has with several letters, as in "Room B." and "Room C".
    """
    letters = Counter(word for word, _ in set(_LETTERED.findall(text)))
    size = len("F. ")
    for match in _INITIALS.finditer(text):
        word, initials = match.groups()
        if len(initials) > size or (word and letters[word] <= 1):
            yield from range(match.start(2) + size, match.end() + 1, size)
