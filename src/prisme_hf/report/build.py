"""The report: verdicts for the pre-registered study, and plain comparisons for any other task."""

import base64
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from ..errors import PrismeError
from ..evaluation.prediction import is_oracle
from ..methods.registry import BACKBONE, SUBJECT
from ..protocol.seal import Protocol
from ..terminal import printable
from . import abstention, breakdowns, comparisons, plots, suite, verdicts
from .rendering import Table, render
from .scores import Scores
from .summary import summary
from .tables import cost_table, language_table, scores_table, systems_table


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


def build_report(scores: Scores, protocol: Protocol) -> Report:
    findings = _verdicts(scores) if scores.is_preregistered else _comparisons(scores)
    tables = [*findings.tables, language_table(scores)]
    tables += [systems_table(scores), cost_table(scores)]
    tables = [table for table in tables if table.rows]
    provenance = _provenance(scores, protocol)
    accuracy = plots.accuracy_against_actions(scores)
    figures = {
        "Accuracy against actions": accuracy,
        "Quality against latency": plots.quality_against_latency(scores),
        "Accuracy against the share answered": plots.accuracy_against_share_answered(scores),
        "Learning curves": plots.learning_curves(scores),
    }
    page = render(
        "report.html",
        name=scores.config.name,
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
        "name": scores.config.name,
        "headline": findings.headline,
        **findings.results,
        "rows": scores.rows,
        "cross_entropy": scores.language,
        "systems": list(scores.training.values()),
    }
    return Report(
        results | provenance,
        files | ({"accuracy.svg": accuracy} if accuracy else {}),
        findings.shown,
        _example_prompt(scores),
    )


def _verdicts(scores: Scores) -> _Findings:
    judged = verdicts.judge(scores)
    attainable = [condition for condition in scores.conditions if not is_oracle(condition.router)]
    tables = [
        suite.verdict_table(judged),
        suite.family_table(scores),
        suite.results_table(scores, attainable, intervals=True),
        *suite.depth_tables(scores),
        suite.skills_table(scores),
    ]
    headline = verdicts.headline(scores, judged)
    featured = suite.results_table(scores, suite.featured(scores))
    results = {
        "exploratory": scores.is_exploratory,
        "verdicts": [asdict(verdict) for verdict in judged],
        "standings": verdicts.standings(scores),
        "guesses": scores.guesses,
    }
    items = suite.examples_table(scores)
    return _Findings(headline, tables, [tables[0], featured, *headline], results, items)


def _comparisons(scores: Scores) -> _Findings:
    if not scores.attainable(SUBJECT):
        raise PrismeError(f"{SUBJECT} is not scored yet; run `--stage eval` first")
    compared = comparisons.compare(scores)
    main = comparisons.at_default_dial(scores, compared)
    leading = comparisons.leading(main)
    lora = leading.get("lora") or leading.get("lora-tuned")
    results = {
        "comparisons": compared,
        "seconds": scores.seconds,
        "lora_difference": lora and asdict(comparisons.interval_of(lora)),
        "unrelated_requests": list(scores.unrelated),
    }
    each_seed = scores.rows if len(scores.config.seeds) > 1 else []
    groups = [breakdowns.group_table(scores, s) for s in scores.splits if scores.grouping]
    tables = [
        *(_split_table(scores, split) for split in scores.splits),
        *groups,
        abstention.abstention_table(scores),
        breakdowns.confusion_table(scores),
        comparisons.difference_table(main),
        scores_table(each_seed, "Each seed", by_seed=True),
    ]
    lines = summary(scores, main)
    wrong = breakdowns.wrong_answers_table(scores)
    return _Findings(lines, tables, [*map(printable, lines), *groups], results, wrong)


def _split_table(scores: Scores, split: str) -> Table:
    rows = (scores.over_seeds(condition, split) for condition in scores.conditions)
    return scores_table([row for row in rows if row])


def _provenance(scores: Scores, protocol: Protocol) -> dict[str, Any]:
    records = list(scores.training.values())
    versions = {f"{name} {v}" for record in records for name, v in record["versions"].items()}
    provenance = {
        "seeds": sorted(record["seed"] for record in scores.training_records(SUBJECT)),
        "hardware": sorted({record["hardware"] for record in records}),
        "timed_on": ", ".join(sorted({t["hardware"] for t in scores.latency.values()})) or None,
        "timed_seeds": list(scores.latency),
        "versions": sorted(versions),
        "data_sha256": scores.data_sha256,
        "backbone": next(
            (record.get("backbone") for record in scores.training_records(BACKBONE)), None
        ),
    }
    if scores.is_preregistered:
        provenance |= {"protocol": protocol.state, "deviations": protocol.read()["deviations"]}
    return provenance


def _example_prompt(scores: Scores) -> str | None:
    """A development item of the suite, with a chain to follow."""
    if not scores.is_preregistered:
        return None
    frame = scores.predictions[scores.predictions["split"].str.startswith("dev")]
    chains = frame[(frame["family"] == "bind") & (frame["depth"] == 3)]
    return next(iter([*chains["prompt"].head(1), *frame["prompt"].head(1)]), None)
