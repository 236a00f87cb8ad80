"""Text files, in whichever encoding they were saved."""

import codecs
import math
import re
from collections.abc import Iterator
from pathlib import Path

import chardet
import charset_normalizer

from ..errors import PrismeError
from ..terminal import say

_UNICODE = ["utf_8", "utf_16", "utf_32"]
_JUDGED_BYTES = 10_000  # on each side of the first that is not ASCII
_REMEDY = (
    "save it as UTF-8, or name its encoding with --encoding: cp1250 for Polish or Czech, cp1254 "
    "for Turkish, cp1251 for Russian, gbk or cp950 for Chinese, cp932 for Japanese, cp1252 for "
    "Western languages"
)


def decode(raw: bytes, path: Path, encoding: str | None = None) -> str:
    """The text of a file's bytes, with its line ends made `\\n`."""
    text = str(_reading(raw, path, encoding))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PrismeError(f"{path}, line {line}: a NUL byte; save the file as UTF-8 text")
    return re.sub(r"\r+\n|\r", "\n", text).removesuffix("\x1a")


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def stream_lines(path: Path) -> Iterator[str]:
    """The lines of a file too large to hold; its encoding is judged from its start."""
    with path.open("rb") as handle:
        head = handle.read(1 << 20)
        head += handle.readline() if head[-1:] > b"\x7f" else b""  # so as not to cut a character
    with path.open(encoding=_reading(head, path).encoding) as lines:
        try:
            yield from (line.removeprefix("\ufeff") for line in lines)
        except UnicodeError as error:
            raise PrismeError(f"{path}: not valid text ({error}); save it as UTF-8") from None


def _reading(raw: bytes, path: Path, named: str | None = None) -> charset_normalizer.CharsetMatch:
    """Valid Unicode is read as such, so that one `--encoding` serves a mixture of files."""
    try:
        other = codecs.lookup(named or "cp1252").name.removesuffix("-sig")
    except LookupError:
        raise PrismeError(f"unknown encoding {named!r}; {_REMEDY}") from None
    allowed = [other] if other.startswith("utf") else [*_UNICODE, other]
    # With no threshold, the library keeps even valid UTF-8 that is full of symbols.
    matches = charset_normalizer.from_bytes(
        raw, steps=20, threshold=math.inf, cp_isolation=allowed, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: match.encoding not in _UNICODE, default=None)
    if match is not None and (named or match.encoding in _UNICODE):
        return match
    if match is None or not _is_western(raw):
        raise PrismeError(f"{path} is not text in UTF-8, UTF-16 or {other}; {_REMEDY}")
    say(f"{path} is not valid UTF-8, and is read as Windows-1252; --encoding names another")
    return match


def _is_western(raw: bytes) -> bool:
    """Polish or Turkish bytes are valid Windows-1252 too, and only a model of languages can tell.

    Its guess is never used to read a file, since a wrong one would go unnoticed.
    """
    first = len(raw) - len(raw.lstrip(bytes(range(128))))
    sample = raw[max(0, first - _JUDGED_BYTES) : first + _JUDGED_BYTES]
    guess = chardet.detect(sample)["encoding"] or "ascii"
    return sample.decode(guess, "replace") == sample.decode("cp1252", "replace")
