"""`prisme report`: gather what a run has stored, and write its results."""

from collections.abc import Sequence
from typing import Any

from ..data import prompting
from ..data.examples import Example
from ..data.records import Record, column_key, text_of
from ..errors import PrismeError, unknown
from ..evaluation.prediction import is_oracle
from ..evaluation.unrelated import count_unchanged
from ..methods.registry import SUBJECT, Job
from ..protocol.seal import Protocol
from ..report.build import Report, build_report
from ..report.scores import Grouping, Scores
from ..storage import read_json, write_json, write_text
from ..suite.splits import is_test
from ..tasks.task import Task
from .folder import SCORES, Run
from .lock import protocol_of
from .predictions import read_predictions

MAX_GROUPS = 200


def write_report(run: Run, protocol: Protocol | None = None, group_by: str | None = None) -> Report:
    report = build_report(_scores(run, group_by), protocol_of(run, protocol or Protocol()))
    for name, text in report.files.items():
        write_text(run.folder / name, text)
    write_json(run.folder / "results.json", report.results)
    shown = [row for row in report.results["rows"] if row["split"] != "calibration"]
    shown = [row for row in shown if not is_oracle(row["router"])]
    for job in filter(run.training, run.jobs):
        rows = [row for row in shown if (row["system"], row["seed"]) == job]
        write_json(run.model(job) / SCORES, {"dataset": run.task.dataset, "rows": rows})
    return report


def grouping(task: Task, column: str) -> Grouping:
    """Each scored row's value in one of the user's columns, read from the data itself."""
    if task.is_preregistered:
        raise PrismeError("the suite's report is already broken down, by family and by depth")
    splits = {split: groups_of(task.split(split), column) for split in task.split_names()}
    return Grouping(column, splits)


def groups_of(examples: Sequence[Example], column: str) -> dict[str, str]:
    """Each example's value in a column, by its id."""
    key = column_key(column)
    rows = [{**example.tags, **example.fields} for example in examples]
    if key not in (names := dict.fromkeys(name for row in rows for name in row)):
        raise unknown("column to group by", column, names)
    cells = {e.id: Record(e.where, {key: r.get(key)}) for e, r in zip(examples, rows, strict=True)}
    groups = {id_: text_of(cell, key, True).strip() or "(empty)" for id_, cell in cells.items()}
    if (count := len(set(groups.values()))) > MAX_GROUPS:
        raise PrismeError(f"{key!r} has {count:,} values, and the limit is {MAX_GROUPS} groups")
    return groups


def _unrelated(run: Run) -> list[dict[str, Any]]:
    """For each trained job, how many unrelated requests got the backbone's very tokens."""
    stored = {job: read_json(path) for job in run.jobs if (path := run.unrelated(job)).exists()}
    frozen = stored.pop(run.jobs[0], {}).get("answers")
    rows = []
    for job, record in stored.items():
        if backbones := record.get("backbone", frozen):
            unchanged = count_unchanged(record["answers"], backbones)
            counts = {"requests": len(backbones), "unchanged": unchanged}
            rows.append(job._asdict() | counts | {"share": unchanged / len(backbones)})
    return rows


def _scores(run: Run, group_by: str | None) -> Scores:
    frame = read_predictions(run)
    present = list(frame["split"].unique())
    splits = run.task.reported_splits(present)
    part = "test" if run.task.is_preregistered and is_test(splits[0]) else "val"
    language = [run.language(part, job) for job in run.jobs]
    saved = run.model(Job(SUBJECT, run.config.seeds[0])) / prompting.FILE
    asked = prompting.Prompting.load(saved) if saved.exists() else prompting.Prompting()
    return Scores(
        config=run.config,
        is_preregistered=run.task.is_preregistered,
        data_sha256=run.task.digest(),
        predictions=frame,
        splits=splits,
        guesses={split: run.task.guesses(split) for split in splits},
        training={job: record for job in run.jobs if (record := run.training(job))},
        language=[row for path in language if path.exists() for row in read_json(path)["rows"]],
        latency={s: read_json(path) for s in run.config.seeds if (path := run.latency(s)).exists()},
        labels=asked.labels,
        has_spans=asked.spans,
        grouping=grouping(run.task, group_by) if group_by else None,
        unrelated=_unrelated(run),
    )
