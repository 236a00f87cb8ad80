"""Text files as text. No encoding is ever guessed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import PrismeError

_REMEDY = (
    "save it as UTF-8, or name its encoding with --encoding. Excel's files usually need cp1252; "
    "cp1250 for Polish or Czech, cp1254 for Turkish, cp1251 for Russian, gbk or cp950 for Chinese, "
    "cp932 for Japanese, and mac-roman from an old Mac"
)


def decode(raw: bytes, path: Path, encoding: str | None = None) -> str:
    """The text of a file's bytes, with its line ends made `\\n`.

    `encoding` is that of files which are not Unicode, so that one flag serves a call whose training
    data came from Excel and whose evaluation data did not.
    """
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, or what a byte-order mark says
    except UnicodeDecodeError:
        text = _decode_as(raw, path, encoding or "utf-8")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise PrismeError(f"{path}, line {line}: a NUL byte; save the file as UTF-8 text")
    # Files that were joined with `cat` keep their byte-order marks.
    return re.sub(r"\r+\n|\r", "\n", text).replace("\n\ufeff", "\n").removesuffix("\x1a")


def _decode_as(raw: bytes, path: Path, encoding: str) -> str:
    try:
        return raw.decode(encoding)
    except LookupError:
        raise PrismeError(f"unknown encoding {encoding!r} for {path}; {_REMEDY}") from None
    except UnicodeDecodeError as error:
        line = len(raw[: error.start + 1].splitlines())
        raise PrismeError(
            f"{path}, line {line}: the byte {raw[error.start]:#04x} is not text in the encoding "
            f"{encoding.upper()}; {_REMEDY}"
        ) from None


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def stream_lines(path: Path) -> Iterator[str]:
    """The lines of a Unicode file that is too large to hold."""
    with path.open("rb") as handle:
        encoding = json.detect_encoding(handle.read(4))
    with path.open(encoding=encoding) as lines:
        try:
            yield from (line.removeprefix("\ufeff") for line in lines)
        except UnicodeError as error:
            raise PrismeError(f"{path}: not valid text ({error}); save it as UTF-8") from None
