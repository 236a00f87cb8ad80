"""Text files, in whichever encoding they were saved."""

import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from ..errors import PrismeError
from ..terminal import say


def decode(raw: bytes, path: Path) -> str:
    """The text of a file's bytes, with its line ends made `\\n`."""
    text = str(_best_match(raw, path))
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
    encoding = _best_match(head, path).encoding
    with path.open(encoding=encoding) as lines:
        try:
            yield from (line.removeprefix("\ufeff") for line in lines)
        except UnicodeError as error:
            raise PrismeError(f"{path}: not valid text ({error}); save it as UTF-8") from None


def _best_match(raw: bytes, path: Path) -> charset_normalizer.CharsetMatch:
    # With no chunk to sample, the library goes by a BOM, and else by what decodes. It would
    # otherwise take valid UTF-8 that is full of symbols for some other encoding.
    match = charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=0,
        cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise PrismeError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252")
    if match.encoding == "cp1252":
        say(f"{path} is not valid UTF-8, and is read as Windows-1252")
    return match
