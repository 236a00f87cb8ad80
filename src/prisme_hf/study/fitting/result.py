"""What a fit measured."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...evaluation.generation import Prediction
from ...evaluation.statistics import Interval, paired_bootstrap
from ...evaluation.summary import summarise
from ...evaluation.system import LADDER, NO_DIAL, Dial
from ...ranks import on_first_rank
from ...storage import FORMAT, write_json, write_jsonl
from ..folder import SCORES
from ..tables import scores_table

DIALS = (*LADDER, Dial("value", 8))
Scored = Mapping[tuple[str, Dial], Sequence[Prediction]]  # by system and dial


@dataclass(frozen=True)
class FitResult:
    """`rows` are held-out scores, in the form of a run's results; `frozen` is the model before."""

    folder: Path
    rows: list[dict[str, Any]]
    seconds: dict[str, float]  # of training, by system
    lora_difference: Interval | None = None  # PRISME at its default dial, minus LoRA

    def __rich__(self) -> Any:
        notes = [f"{name} trained in {seconds:,.0f} s." for name, seconds in self.seconds.items()]
        if difference := self.lora_difference:
            is_loss = self.rows[0]["exact_match"] is None
            shown = (
                f"{difference.format(digits=3)} nats"
                if is_loss
                else f"{difference.format(100)} points"
            )
            notes.append(f"PRISME (value) minus LoRA: {shown}, with a paired 95 % interval.")
        title = "Held out: before (frozen) and after"
        return scores_table(title, self.rows, "\n".join(notes)).__rich__()


def conclude(folder: Path, scored: Scored, seconds: dict[str, float], seed: int) -> FitResult:
    """Summarise the predictions, and store both."""
    rows, lines, difference = [], [], None
    for (system, dial), predictions in scored.items():
        origin = {"system": system, **dial._asdict(), "seed": seed, "split": "held_out"}
        rows.append(origin | summarise(predictions))
        lines += [{"format": FORMAT} | origin | vars(prediction) for prediction in predictions]
    if lora := scored.get(("lora", NO_DIAL)):
        difference = paired_bootstrap(
            _scores(scored["prisme", DIALS[-1]]), _scores(lora), seed=seed
        )

    def store() -> None:
        write_jsonl(folder / "predictions.jsonl", lines)
        comparison = {"seconds": seconds, "lora_difference": difference and asdict(difference)}
        write_json(folder / "results.json", {"rows": rows, **comparison})
        own = [row for row in rows if row["system"] != "lora"]
        write_json(folder / SCORES, {"dataset": "held-out data", "rows": own})

    on_first_rank(store)
    return FitResult(folder, rows, seconds, difference)


def _scores(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Exact match; or the loss, where there is only plain text."""
    asked = {p.id: float(p.correct) for p in predictions if p.answer is not None}
    return asked or {p.id: p.loss or 0.0 for p in predictions}
