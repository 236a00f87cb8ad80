"""Per-item predictions on disk, from which every result is rebuilt."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

import pandas as pd

from ..data.suite.generate import Item
from ..data.tables import read_records
from ..errors import PrismeError
from ..evaluation.generation import Prediction
from ..evaluation.system import NO_DIAL, Dial
from ..storage import FORMAT, check_format, write_jsonl
from .folder import Job, Run

ITEMS = "items.jsonl"
CONDITION = ["system", "router", "budget"]
Predictions = Mapping[Dial, Sequence[Prediction]]


def store_predictions(
    run: Run, job: Job, split: str, items: Sequence[Item], predictions: Predictions
) -> None:
    path = run.predictions(split, job)
    if not path.with_name(ITEMS).exists():
        write_jsonl(path.with_name(ITEMS), ({"format": FORMAT, **item} for item in items))
    origin = {"format": FORMAT, **job._asdict(), "split": split}
    write_jsonl(
        path,
        (
            origin | dial._asdict() | vars(prediction) | {"correct": prediction.correct}
            for dial, group in predictions.items()
            for prediction in group
        ),
    )


def read_predictions(run: Run) -> pd.DataFrame:
    """Every stored prediction, with its item's family, depth and prompt."""
    frames = []
    for folder in sorted(path.parent for path in run.folder.glob(f"predictions/*/{ITEMS}")):
        items = _read(folder / ITEMS)[["id", "family", "depth", "prompt"]]
        files = [path for path in sorted(folder.glob("*.jsonl")) if path.name != ITEMS]
        frames += [_read(path).merge(items, on="id") for path in files]
    if not frames:
        raise PrismeError(f"{run.folder} holds no predictions yet; run `--stage eval` first")
    # Columns that some systems leave empty would otherwise hold objects.
    return pd.concat(frames, ignore_index=True).astype({"loss": float, "stop_actions": float})


def as_predictions(frame: pd.DataFrame) -> list[Prediction]:
    columns = frame[[field.name for field in fields(Prediction)]].astype(object)
    return [Prediction(*row) for row in columns.where(columns.notna(), None).to_numpy().tolist()]


def _read(path: Path) -> pd.DataFrame:
    try:
        rows = json.loads(b"[" + b",".join(path.read_bytes().splitlines()) + b"]")
    except ValueError as error:
        raise PrismeError(f"{path} is damaged ({error}); delete it and score again") from None
    check_format(rows[0].get("format") if rows else None, path)
    return pd.DataFrame(rows)


def import_predictions(path: Path, items: Sequence[Item]) -> Predictions:
    """Another method's answers: a row with `id` and `prediction` for each of `items`."""
    given: dict[str, str] = {}
    for record in read_records(path, lambda keys: {"id", "prediction"} <= set(keys)):
        if not {"id", "prediction"} <= record.fields.keys():
            raise PrismeError(f"{record.where}: a row needs `id` and `prediction`")
        identifier, text = str(record.fields["id"]).strip(), record.fields["prediction"]
        if identifier in given:
            raise PrismeError(f"{record.where}: a second prediction for {identifier}")
        given[identifier] = "" if text is None else str(text)
    if missing := [item["id"] for item in items if item["id"] not in given]:
        raise PrismeError(
            f"{path} lacks {len(missing)} of {len(items)} items, such as {missing[0]}"
        )
    texts = [(item, given[item["id"]]) for item in items]
    return {
        NO_DIAL: [
            Prediction(i["id"], text, text.strip(), i["answer"].strip(), None) for i, text in texts
        ]
    }
