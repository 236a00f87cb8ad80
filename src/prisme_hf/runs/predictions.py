"""Per-item predictions on disk, from which every result is rebuilt."""

import json
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ..data.examples import Example, canonical, question_key
from ..data.files import read_path
from ..data.prompting import Prompting
from ..errors import PrismeError
from ..evaluation.prediction import Prediction, Predictions, is_oracle
from ..inference.system import NO_DIAL
from ..methods.registry import Job
from ..report.scores import BY_ITEM, OVERALL
from ..storage import FORMAT, check_format, read_json_if_any, write_json, write_jsonl
from .folder import Run

ITEMS = "items.jsonl"
METRICS = ".metrics.json"  # beside a file of predictions: what the user's own metrics make of it


def store_predictions(
    run: Run, job: Job, split: str, examples: Sequence[Example], predictions: Predictions
) -> None:
    path = run.predictions(split, job)
    if not path.with_name(ITEMS).exists():
        write_jsonl(path.with_name(ITEMS), ({"format": FORMAT, **e.as_item()} for e in examples))
    path.with_suffix(METRICS).unlink(missing_ok=True)
    origin = {"format": FORMAT, **job._asdict(), "split": split}
    write_jsonl(
        path,
        (
            origin | dial._asdict() | vars(prediction) | {"correct": prediction.correct}
            for dial, group in predictions.items()
            for prediction in group
        ),
    )


def store_metrics(run: Run, job: Job, split: str) -> None:
    """From stored predictions, so that a new or changed metric needs no model."""
    if not run.task.scorer.metrics:
        return
    path = run.predictions(split, job)
    rows = []
    for (router, budget), group in _answered(_read(path)).groupby(["router", "budget"]):
        if not is_oracle(router):
            measured = run.task.scorer(group["prediction"].fillna("").tolist(), [*group["answer"]])
            rows.append({"router": router, "budget": int(budget), **measured._asdict()})
    write_json(path.with_suffix(METRICS), {"rows": rows})


def read_predictions(run: Run) -> pd.DataFrame:
    """Every stored prediction, with its item's prompt and tags, and the user's metrics."""
    frames = []
    for folder in sorted(path.parent for path in run.folder.glob(f"predictions/*/{ITEMS}")):
        items = _read(folder / ITEMS)
        questions = pd.Series(map(question_key, items["prompt"], items["answer"]))
        listed = items.get("also_accepted", [None] * len(items))
        items = items.filter(["id", "family", "depth", "prompt"])
        items["aliases"] = [tuple(each) if isinstance(each, list) else () for each in listed]
        items["question"] = questions.factorize()[0]  # equal for copies of a row
        files = [path for path in sorted(folder.glob("*.jsonl")) if path.name != ITEMS]
        frames += [_with_metrics(path).merge(items, on="id") for path in files]
    if not frames:
        raise PrismeError(f"{run.folder} holds no predictions yet; run `--stage eval` first")
    # Columns that some systems leave empty would otherwise hold objects.
    numbers = dict.fromkeys(["loss", "stop_actions", "loss_without_stop"], float)
    frame = pd.concat(frames, ignore_index=True)
    return frame.reindex(columns=frame.columns.union(numbers, sort=False)).astype(numbers)


def _with_metrics(path: Path) -> pd.DataFrame:
    frame = _read(path)
    for row in read_json_if_any(path.with_suffix(METRICS)).get("rows", ()):
        own = frame[(frame["router"] == row["router"]) & (frame["budget"] == row["budget"])]
        for prefix, values in ((OVERALL, row["overall"]), (BY_ITEM, row["by_item"])):
            for name, value in values.items():
                frame.loc[_answered(own).index, prefix + name] = value
    return frame


def _answered(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[frame["answer"].notna()]


def _read(path: Path) -> pd.DataFrame:
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError as error:
        raise PrismeError(f"{path} is damaged ({error}); delete it and score again") from None
    check_format(rows[0].get("format") if rows else None, path)
    return pd.DataFrame(rows)


def import_predictions(path: Path, examples: Sequence[Example]) -> Predictions:
    """Another method's answers: a row with `id` and `prediction` for each of `examples`."""
    given: dict[str, str] = {}
    for record in read_path(
        path, lambda keys: {"id", "prediction"} <= set(keys), None, "evaluation"
    ):
        if not {"id", "prediction"} <= record.fields.keys():
            raise PrismeError(f"{record.where}: a row needs `id` and `prediction`")
        identifier = str(record.fields["id"]).strip()
        text = record.fields["prediction"]
        if identifier in given:
            raise PrismeError(f"{record.where}: a second prediction for {identifier}")
        given[identifier] = "" if text is None else str(text)
    if missing := [example.id for example in examples if example.id not in given]:
        raise PrismeError(
            f"{path} lacks {len(missing)} of {len(examples)} items, such as {missing[0]}"
        )
    return {
        NO_DIAL: [
            Prediction(e.id, text, canonical(text), Prompting().reference(e, canonical(text)), None)
            for e, text in ((e, given[e.id]) for e in examples)
        ]
    }
