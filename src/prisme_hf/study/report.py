"""`prisme report`: results, tables and the page, from what a run has stored."""

import base64
from dataclasses import asdict, dataclass
from typing import Any

from ..errors import PrismeError
from ..evaluation.oracles import is_oracle
from ..protocol.seal import Protocol
from ..storage import write_json, write_text
from . import plots, sections
from .evidence import Evidence
from .folder import SCORES, Run
from .pages import render
from .tables import Table
from .verdicts import headline, judge


@dataclass(frozen=True)
class Report:
    """The parts that the terminal shows."""

    headline: list[str]
    verdicts: Table
    results: Table
    example_prompt: str | None


def build_report(run: Run, protocol: Protocol | None = None) -> Report:
    evidence = Evidence(run)
    if not evidence.splits:
        raise PrismeError(f"{run.folder} has no predictions on a development or test split")
    verdicts = judge(evidence)
    first_lines, verdict_table = headline(evidence, verdicts), sections.verdict_table(verdicts)
    attainable = [condition for condition in evidence.conditions if not is_oracle(condition.router)]
    tables = [
        verdict_table,
        sections.family_table(evidence),
        sections.results_table(evidence, attainable, intervals=True),
        *sections.depth_tables(evidence),
        sections.skills_table(evidence),
        sections.language_table(evidence),
        sections.systems_table(evidence),
    ]
    tables = [table for table in tables if table.rows]
    provenance = _provenance(evidence, protocol or Protocol())
    figures = {
        "Accuracy against actions": plots.accuracy_against_actions(evidence),
        "Quality against latency": plots.quality_against_latency(evidence),
    }
    page = render(
        "report.html",
        name=run.config.name,
        headline=first_lines,
        tables=[*tables, sections.examples_table(evidence)],
        figures={
            title: base64.b64encode(svg.encode()).decode() for title, svg in figures.items() if svg
        },
        provenance=provenance,
    )
    write_text(run.folder / "report.html", page)
    write_text(run.folder / "accuracy.svg", str(figures["Accuracy against actions"]))
    write_text(run.folder / "tables.md", "\n".join(table.markdown() for table in tables))
    write_text(run.folder / "tables.tex", "\n".join(table.latex() for table in tables))
    results = {
        "name": run.config.name,
        "exploratory": evidence.tier == "dev",
        "headline": first_lines,
        "verdicts": [asdict(verdict) for verdict in verdicts],
        "rows": evidence.rows,
        "cross_entropy": evidence.language,
        "guesses": {split: evidence.guesses(split) for split in evidence.splits},
        "systems": list(evidence.training.values()),
    }
    write_json(run.folder / "results.json", results | provenance)
    for job in evidence.training:
        own = [
            r
            for r in evidence.rows
            if (r["system"], r["seed"]) == job and r["split"] != "calibration"
        ]
        rows = [row for row in own if not is_oracle(row["router"])]
        write_json(run.model(job) / SCORES, {"dataset": "PRISME suite", "rows": rows})
    summary = sections.results_table(evidence, sections.featured(evidence))
    return Report(first_lines, verdict_table, summary, _example_prompt(evidence))


def _provenance(evidence: Evidence, protocol: Protocol) -> dict[str, Any]:
    records = list(evidence.training.values())
    return {
        "seeds": sorted({job.seed for job in evidence.training if job.system == "prisme"}),
        "hardware": sorted({record["hardware"] for record in records}),
        "timed_on": evidence.latency and evidence.latency["hardware"],
        "versions": sorted(
            {f"{name} {v}" for record in records for name, v in record["versions"].items()}
        ),
        "protocol": protocol.state,
        "deviations": protocol.read()["deviations"],
    }


def _example_prompt(evidence: Evidence) -> str | None:
    """A development item with a chain to follow."""
    frame = evidence.frame[evidence.frame["split"].str.startswith("dev")]
    chains = frame[(frame["family"] == "bind") & (frame["depth"] == 3)]
    return next(iter([*chains["prompt"].head(1), *frame["prompt"].head(1)]), None)
