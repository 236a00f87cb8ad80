"""Exact match as an `evaluate` metric, with nothing to download."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import datasets

from ..extras import import_extra
from ..tasks.metrics import is_match

if TYPE_CHECKING:
    import evaluate
else:
    evaluate = import_extra("evaluate", "metrics", "ExactMatch")


class ExactMatch(evaluate.Metric):
    """`ExactMatch().compute(predictions=..., references=...)` gives `exact_match`, from 0 to 1."""

    def __init__(self, **kwargs: Any) -> None:
        # In memory there is no cache file for two runs to contend for.
        kwargs.setdefault("keep_in_memory", kwargs.get("num_process", 1) == 1)
        super().__init__(**kwargs)

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="The share of predictions equal to their reference, both stripped.",
            citation="",
            features=datasets.Features({"predictions": text, "references": text}),
        )

    def _compute(self, predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        return {"exact_match": fmean(map(is_match, predictions, references))}
