"""The report: verdicts for the pre-registered study, and plain comparisons for any other task."""

import base64
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..scoring.oracles import is_oracle
from ..systems.registry import BACKBONE, SUBJECT
from ..terminal import printable
from . import breakdowns, comparisons, plots, sections, verdicts
from .evidence import Evidence
from .pages import render
from .summary import summary
from .table import Table


@dataclass(frozen=True)
class Report:
    results: dict[str, Any]  # for results.json
    files: dict[str, str]  # the page, the tables and a plot, by file name
    summary: list[Table | str]  # what the terminal shows
    example_prompt: str | None


class _Findings(NamedTuple):
    headline: list[str]
    tables: list[Table]  # for the page
    shown: list[Table | str]  # in the terminal
    results: dict[str, Any]
    items: Table  # prompts and answers, which only the page has


def build_report(evidence: Evidence, protocol: Protocol) -> Report:
    findings = _verdicts(evidence) if evidence.is_preregistered else _comparisons(evidence)
    tables = [*findings.tables, sections.language_table(evidence)]
    tables += [sections.systems_table(evidence), sections.cost_table(evidence)]
    tables = [table for table in tables if table.rows]
    provenance = _provenance(evidence, protocol)
    accuracy = plots.accuracy_against_actions(evidence)
    figures = {
        "Accuracy against actions": accuracy,
        "Quality against latency": plots.quality_against_latency(evidence),
    }
    page = render(
        "report.html",
        name=evidence.config.name,
        headline=findings.headline,
        tables=[*tables, findings.items] if findings.items.rows else tables,
        figures={
            name: base64.b64encode(svg.encode()).decode() for name, svg in figures.items() if svg
        },
        provenance=provenance,
    )
    files = {
        "report.html": page,
        "tables.md": "\n".join(table.markdown() for table in tables),
        "tables.tex": "\n".join(table.latex() for table in tables),
    }
    results = {
        "name": evidence.config.name,
        "headline": findings.headline,
        **findings.results,
        "rows": evidence.rows,
        "cross_entropy": evidence.language,
        "systems": list(evidence.training.values()),
    }
    return Report(
        results | provenance,
        files | ({"accuracy.svg": accuracy} if accuracy else {}),
        findings.shown,
        _example_prompt(evidence),
    )


def _verdicts(evidence: Evidence) -> _Findings:
    judged = verdicts.judge(evidence)
    attainable = [condition for condition in evidence.conditions if not is_oracle(condition.router)]
    tables = [
        sections.verdict_table(judged),
        sections.family_table(evidence),
        sections.results_table(evidence, attainable, intervals=True),
        *sections.depth_tables(evidence),
        sections.skills_table(evidence),
    ]
    headline = verdicts.headline(evidence, judged)
    featured = sections.results_table(evidence, sections.featured(evidence))
    results = {
        "exploratory": evidence.is_exploratory,
        "verdicts": [asdict(verdict) for verdict in judged],
        "standings": verdicts.standings(evidence),
        "guesses": evidence.guesses,
    }
    items = sections.examples_table(evidence)
    return _Findings(headline, tables, [tables[0], featured, *headline], results, items)


def _comparisons(evidence: Evidence) -> _Findings:
    if not evidence.attainable(SUBJECT):
        raise PrismeError(f"{SUBJECT} is not scored yet; run `--stage eval` first")
    compared = comparisons.compare(evidence)
    main = comparisons.at_default_dial(evidence, compared)
    leading = comparisons.leading(main)
    lora = leading.get("lora") or leading.get("lora-tuned")
    seconds = {
        system: fmean(sections.seconds(record) for record in records)
        for system in evidence.config.systems
        if (records := evidence.records(system)) and records[0]["stages"]
    }
    results = {
        "comparisons": compared,
        "seconds": seconds,
        "lora_difference": lora and asdict(comparisons.interval_of(lora)),
        "unrelated_requests": list(evidence.unrelated),
    }
    groups = [breakdowns.group_table(evidence, s) for s in evidence.splits if evidence.grouping]
    tables = [
        *(comparisons.split_table(evidence, split) for split in evidence.splits),
        *groups,
        breakdowns.confusion_table(evidence),
        comparisons.difference_table(main),
        comparisons.seed_table(evidence),
    ]
    lines = summary(evidence, main)
    wrong = breakdowns.wrong_answers_table(evidence)
    return _Findings(lines, tables, [*map(printable, lines), *groups], results, wrong)


def _provenance(evidence: Evidence, protocol: Protocol) -> dict[str, Any]:
    records = list(evidence.training.values())
    versions = {f"{name} {v}" for record in records for name, v in record["versions"].items()}
    provenance = {
        "seeds": sorted(record["seed"] for record in evidence.records(SUBJECT)),
        "hardware": sorted({record["hardware"] for record in records}),
        "timed_on": evidence.latency and evidence.latency["hardware"],
        "versions": sorted(versions),
        "data_sha256": evidence.data_sha256,
        "backbone": next((record.get("backbone") for record in evidence.records(BACKBONE)), None),
    }
    if evidence.is_preregistered:
        provenance |= {"protocol": protocol.state, "deviations": protocol.read()["deviations"]}
    return provenance


def _example_prompt(evidence: Evidence) -> str | None:
    """A development item of the suite, with a chain to follow."""
    if not evidence.is_preregistered:
        return None
    frame = evidence.frame[evidence.frame["split"].str.startswith("dev")]
    chains = frame[(frame["family"] == "bind") & (frame["depth"] == 3)]
    return next(iter([*chains["prompt"].head(1), *frame["prompt"].head(1)]), None)
