"""What a fit returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from ..evaluation.prediction import Score
from ..evaluation.statistics import Interval
from ..report.build import Report
from ..runs.export import export
from ..runs.folder import ADAPTER, Run
from ..runs.report import write_report
from ..runs.score import scored_jobs


@dataclass(frozen=True)
class FitResult:
    """`rows` are held-out scores, in the form of a run's results; `frozen` is the model before."""

    folder: Path
    rows: list[Score]
    seconds: dict[str, float]  # of training one seed, by system
    lora_difference: Interval | None = None  # PRISME at its default dial, minus LoRA
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    _report: Report | None = field(default=None, repr=False, compare=False)

    @property
    def adapter(self) -> Path:
        """The folder to share, which holds the adapter and none of the data."""
        return self.folder / ADAPTER

    def __str__(self) -> str:
        """The summary that the command prints, without its tables."""
        return "\n".join(part for part in self._summary() if isinstance(part, str))

    def __rich__(self) -> Any:
        return Group(*(Text(part) if isinstance(part, str) else part for part in self._summary()))

    def _summary(self) -> list[Any]:
        return self._report.summary if self._report else []


def conclude(run: Run, group_by: str | None) -> FitResult:
    """Write the report, and copy the adapter to its own folder."""
    report = write_report(run, group_by=group_by)
    export(run, scored_jobs(run))
    results = report.results
    difference = results["lora_difference"]
    return FitResult(
        run.folder,
        [row for row in results["rows"] if (row["system"], row["seed"]) in scored_jobs(run)],
        results["seconds"],
        difference and Interval(**difference),
        results["comparisons"],
        report,
    )
