"""How an answer is scored: exact match, token F1, and the user's own metrics."""

import math
import re
import runpy
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..data.examples import UNSPACED, canonical
from ..errors import PrismeError
from ..extras import import_extra

# A function of (prediction, reference); an `evaluate` metric; its name; or FILE.py:FUNCTION.
Metric = Callable[[str, str], float] | str | Any
_ALWAYS_MEASURED = ("exact_match", "token_f1")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")  # or a character, in a script without spaces


def is_match(prediction: str | None, reference: str | None) -> bool:
    """Equal but for surrounding white space and the encoding of accents. None matches nothing."""
    if prediction is None or reference is None:
        return False
    return canonical(str(prediction)) == canonical(str(reference))


def token_f1(prediction: str | None, reference: str | None) -> float:
    """Over words, in any order and any case. Punctuation counts: -3 is not 3."""
    ours = Counter(_WORD.findall(canonical(prediction or "").casefold()))
    theirs = Counter(_WORD.findall(canonical(reference or "").casefold()))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def span_scores(prediction: str | None, references: Iterable[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the reference that suits it best."""
    ours = _squad_words(prediction or "")
    pairs = []
    for theirs in map(_squad_words, references):
        shared = (Counter(ours) & Counter(theirs)).total()
        f1 = 2 * shared / (len(ours) + len(theirs)) if ours and theirs else ours == theirs
        pairs.append((float(ours == theirs), float(f1)))
    return max(match for match, _ in pairs), max(f1 for _, f1 in pairs)


def _squad_words(text: str) -> list[str]:
    """In lower case, and without punctuation or articles."""
    text = canonical(text).lower().translate(_NO_PUNCTUATION)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def macro_f1(predictions: Sequence[str | None], references: Sequence[str | None]) -> float:
    """The mean of each reference label's F1, so that a rare label counts as much as any."""
    said = Counter(predictions)
    right = Counter(r for p, r in zip(predictions, references, strict=True) if is_match(p, r))
    wanted = Counter(references)
    return fmean(2 * right[label] / (said[label] + wanted[label]) for label in wanted)


class Measured(NamedTuple):
    overall: dict[str, float]
    by_item: dict[str, list[float]]  # of functions only: an `evaluate` metric scores a whole set


class Scorer:
    """Metrics beyond exact match and token F1, which every result has."""

    def __init__(self, metrics: Sequence[Metric] = ()) -> None:
        loaded = [_load(metric) for metric in metrics if metric not in _ALWAYS_MEASURED]
        self.metrics = {_name_of(metric): metric for metric in loaded}
        if len(self.metrics) < len(loaded):
            raise PrismeError("two metrics have one name; give each function a name of its own")

    def __call__(self, predictions: Sequence[str], references: Sequence[str]) -> Measured:
        measured = Measured({}, {})
        for name, metric in self.metrics.items():
            try:
                if hasattr(metric, "compute"):
                    values = metric.compute(predictions=predictions, references=references)
                    numbers = {k: float(v) for k, v in values.items() if isinstance(v, Real)}
                else:
                    measured.by_item[name] = list(map(float, map(metric, predictions, references)))
                    numbers = {name: fmean(measured.by_item[name])}
            except Exception as error:  # the user's code, which may raise anything
                raise PrismeError(f"the metric {name} failed: {error!r}") from error
            if not numbers or not all(map(math.isfinite, numbers.values())):
                raise PrismeError(f"the metric {name} must give finite numbers, not {numbers}")
            for key, value in numbers.items():
                measured.overall[key if key.startswith(name) else f"{name}.{key}"] = value
        return measured


def _load(metric: Metric) -> Any:
    if not isinstance(metric, str):
        return metric
    file, _, function = metric.rpartition(":")
    if file.endswith(".py"):
        if not Path(file).is_file() or function not in (names := runpy.run_path(file)):
            raise PrismeError(f"found no function {function!r} in {file}")
        return names[function]
    evaluate = import_extra("evaluate", "metrics", f"the metric {metric!r}")
    try:
        return evaluate.load(metric)
    except (OSError, ImportError) as error:
        raise PrismeError(
            f"could not load the metric {metric!r} with `evaluate` ({error}); "
            "a function is named FILE.py:FUNCTION"
        ) from None


def _name_of(metric: Any) -> str:
    if hasattr(metric, "compute"):
        return str(getattr(metric, "name", "metrics"))
    if not callable(metric):
        raise PrismeError(f"a metric is a function, an `evaluate` metric or a name, not {metric!r}")
    return str(getattr(metric, "__name__", type(metric).__name__)).strip("<>")
