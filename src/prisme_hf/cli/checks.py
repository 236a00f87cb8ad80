"""Refusing a bad flag or file at once, before torch takes seconds to import.

The library checks all of these again, and more. A test holds the names here to its own.
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import PrismeError, unknown

BUDGETS = tuple(map(str, range(9)))
DTYPES = ("float32", "bfloat16", "int8", "int4")
ROUTERS = ("random", "uniform", "fixed", "entropy", "norm", "value", "value-stop")
SYSTEMS: tuple[str, ...] = ("continued", "dense", "five-shot", "frozen", "lora", "lora-time")
SYSTEMS += ("lora-tuned", "matched", "prisme", "recurrent")
_MOST_BYTES = 5_000_000  # of a file that is read early, and so twice


def require_known(options: dict[str, Any]) -> None:
    """Of a command's options, by their names. A plugin may add routers and systems."""
    from ..data.patterns import compile_pattern

    known = {"budget": BUDGETS, "dtype": DTYPES}
    # A program that has imported the library before it calls `main` may have registered some too.
    is_extended = options.get("plugin") or "prisme_hf.model.routers" in sys.modules
    known |= {} if is_extended else {"router": ROUTERS, "compare": SYSTEMS}
    for option, choices in known.items():
        for value in _each(options.get(option)):
            if value not in choices:
                raise unknown("system" if option == "compare" else option, value, choices)
    if options.get("answer_pattern"):
        compile_pattern(options["answer_pattern"])


def _each(given: str | Iterable[str] | None) -> list[str]:
    texts = [given] if isinstance(given, str) else given or ()
    return [word for text in texts for word in text.replace(",", " ").split()]


def require_model(name: str) -> None:
    """Only a name that cannot be the Hub's is refused here."""
    path = Path(name).expanduser()
    if not path.exists() and (path.is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise PrismeError(f"{name} is not a model's folder")


def require_sources(*names: str | None) -> None:
    from ..tasks.sources import is_local

    for name in filter(None, names):
        is_local(name)


def require_examples(name: str, options: dict[str, Any]) -> None:
    """Read a small file as a first fit will. Its messages come when it is read again."""
    from ..data.columns import Columns
    from ..tasks.sources import read_examples
    from ..terminal import silenced

    prompt, answer = options["prompt_column"], options["answer_column"]
    columns = Columns(prompt, answer, options["prompt_template"], encoding=options["encoding"])
    path = Path(name).expanduser()
    if path.is_file() and path.stat().st_size <= _MOST_BYTES:
        with silenced():
            read_examples(path, columns)


def spare_other_files(path: Path | None) -> Path | None:
    """Results may replace earlier results, and no other file, such as the data."""
    from ..storage import read_json

    if path and path.is_file() and path.stat().st_size:
        try:
            read_json(path)
        except PrismeError:
            raise PrismeError(f"{path} holds something else; choose another name") from None
    return path
