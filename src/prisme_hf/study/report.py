"""`prisme report`: gather what a run has stored, and write its results."""

from ..protocol.seal import Protocol
from ..report.build import Report, build_report
from ..report.evidence import Evidence
from ..scoring.oracles import is_oracle
from ..storage import read_json, write_json, write_text
from .folder import SCORES, Run
from .lock import protocol_of
from .predictions import read_predictions


def write_report(run: Run, protocol: Protocol | None = None) -> Report:
    report = build_report(_evidence(run), protocol_of(run, protocol or Protocol()))
    for name, text in report.files.items():
        write_text(run.folder / name, text)
    write_json(run.folder / "results.json", report.results)
    shown = [row for row in report.results["rows"] if row["split"] != "calibration"]
    shown = [row for row in shown if not is_oracle(row["router"])]
    for job in filter(run.training, run.jobs):
        rows = [row for row in shown if (row["system"], row["seed"]) == job]
        write_json(run.model(job) / SCORES, {"dataset": run.task.dataset, "rows": rows})
    return report


def _evidence(run: Run) -> Evidence:
    frame = read_predictions(run)
    present = list(frame["split"].unique())
    splits = run.task.reported_splits(present)
    part = "test" if run.task.is_preregistered and splits[0].startswith("test") else "val"
    language = [run.language(part, job) for job in run.jobs]
    return Evidence(
        config=run.config,
        is_preregistered=run.task.is_preregistered,
        data_sha256=run.task.digest(),
        frame=frame,
        splits=splits,
        guesses={split: run.task.guesses(split) for split in splits},
        training={job: record for job in run.jobs if (record := run.training(job))},
        language=[row for path in language if path.exists() for row in read_json(path)["rows"]],
        latency=read_json(run.latency) if run.latency.exists() else None,
    )
