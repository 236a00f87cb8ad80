"""The tables that any task has, for a report and for the command line alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..evaluation.prediction import Score
from ..methods.registry import spec_of
from .rendering import NOTHING, Table, number, percent
from .scores import Condition, Scores, seconds_of


def scores_table(rows: Sequence[Score], title: str = "", by_seed: bool = False) -> Table:
    """A line for each score. A column in which none has a figure is left out."""
    is_one_split = len({row["split"] for row in rows}) == 1
    metrics = dict.fromkeys(name for row in rows for name in row.get("metrics", ()))

    def line(row: Score) -> dict[str, str]:
        has_dial = row["router"] != "none"
        interval = (row.get("exact_match_low"), row.get("exact_match_high"))
        return {
            "split": NOTHING if is_one_split else row["split"],
            "system": row["system"],
            "router": row["router"] if has_dial else NOTHING,
            "budget": str(row["budget"]) if has_dial else NOTHING,
            "seed": str(row["seed"]) if by_seed else NOTHING,
            "exact match %": percent(row["exact_match"], *interval),
            "macro-F1 %": percent(row.get("macro_f1")),
            "token F1 %": percent(row.get("token_f1")),
            "SQuAD EM %": percent(row.get("span_exact_match")),
            "SQuAD F1 %": percent(row.get("span_f1")),
            "calibration error": number(row.get("calibration_error"), 3),
            "answer loss": number(row["loss"], 3),
            **{name: number(row.get("metrics", {}).get(name), 3) for name in metrics},
            "actions": number(row.get("mean_actions")),
            "cut short %": percent(row.get("cut_short")),
        }

    lines = list(map(line, rows))
    used = {column for cells in lines for column, cell in cells.items() if cell != NOTHING}
    lines = [{column: cells[column] for column in cells if column in used} for cells in lines]
    if is_one_split and not title:
        title = f"Scores on {rows[0]['split']} ({rows[0]['items']:,} items)"
    names = used & {"split", "system", "router"}
    return Table.of(title or "Scores", lines, text_columns=len(names))


def groups_table(rows: Sequence[Score], column: str) -> Table:
    """A line for each value of a column, from scores that have `groups`."""
    lines: dict[tuple[str, str], dict[str, str]] = {}
    is_text = rows[0]["exact_match"] is None
    for row in rows:
        for name, group in row["groups"].items():
            start = {"split": row["split"], column: name, "rows": f"{group['items']:,}"}
            line = lines.setdefault((row["split"], name), start)
            dial = row["system"] if row["router"] == "none" else f"{row['router']} {row['budget']}"
            line[dial] = number(group["loss"], 3) if is_text else percent(group["exact_match"])
            if row["budget"]:  # the last dial's are shown, in the last column
                line.pop("actions", None)
                line["actions"] = number(group["mean_actions"])
    title = f"{'Loss' if is_text else 'Exact match (%)'} by group"
    return Table.of(title, list(lines.values()), "Actions are those of the last dial.", 2)


def language_table(scores: Scores) -> Table:
    lines = []
    if scores.language:
        groups = pd.DataFrame(scores.language).groupby(list(Condition._fields), sort=False)
        means = groups[["cross_entropy", "mean_actions"]].mean()
        frozen = means["cross_entropy"].iloc[0]
        lines = [
            {
                "system": str(Condition(*key)),
                "nats": number(loss, 4),
                "change": f"{loss / frozen - 1:+z.2%}",
                "actions": number(actions),
            }
            for key, (loss, actions) in means.iterrows()
        ]
    is_written = not scores.config.corpus
    text = "held-out text that the backbone wrote" if is_written else "the held-out corpus"
    return Table.of(f"Cross-entropy on {text}", lines)


def systems_table(scores: Scores) -> Table:
    def line(system: str, records: list[dict[str, Any]]) -> dict[str, str]:
        stages = _learning_stages(records[0])
        return {
            "system": system,
            "inference": spec_of(system).inference,
            "seeds": " ".join(str(record["seed"]) for record in records),
            "stream": " + ".join(stage.get("stream_hash", "")[:8] for stage in stages),
            "parameters": f"{records[0]['parameters']:,}",
            "added": f"{records[0]['added_parameters']:,}",
            "examples": " + ".join(f"{stage.get('examples', 0):,}" for stage in stages) or "0",
            "tokens": " + ".join(f"{stage.get('tokens', 0):,}" for stage in stages) or "0",
        }

    trained = {system: scores.training_records(system) for system in scores.config.systems}
    lines = [line(system, records) for system, records in trained.items() if records]
    note = (
        "Figures are the first seed's. Systems with one stream hash saw the same batches. "
        "Where there are two figures, they are for an editor's glance and its marks."
    )
    return Table.of("Systems", lines, note, text_columns=4)


def cost_table(scores: Scores) -> Table:
    lines = []
    for job, record in scores.training.items():
        if stages := _learning_stages(record):
            line = {
                "system": str(job),
                "step kept": " + ".join(map(_step_kept, stages)),
                "seconds": number(seconds_of(record), 0),
                "core-seconds": number(record.get("core_seconds"), 0),
                "peak MB": number(record["peak_memory_mb"], 0),
            }
            lines.append(line)
    note = (
        "An editor's cost covers the backbone's states and all its stages. The core-seconds of "
        "lora-tuned cover only its chosen rate, up to the step kept."
    )
    return Table.of("Cost of training", lines, note)


def bench_table(measured: Mapping[str, Any]) -> Table:
    def line(row: dict[str, Any]) -> dict[str, str]:
        ratio, low, high = (number(row[key], 3) for key in ("ratio", "ratio_low", "ratio_high"))
        return {
            "path": row["path"],
            "system": str(Condition.of(row)),
            "ms/token": number(row["ms_per_token"]),
            "ratio": f"{ratio} [{low}, {high}]",
            "actions": number(row["mean_actions"], 1),
            "MFLOP": number(row["operations"] / 1e6, 1),
            "prefill ms": number(row.get("prefill_ms"), 0),
            "tokens/s at 32": number(row.get("batch32_tokens_per_second"), 0),
            "peak MB": number(row.get("peak_memory_mb"), 0),
        }

    note = (
        "Medians over prompts at batch 1, with 95 % intervals. A ratio is to the backbone on the "
        f"same path. Prefill reads {measured['prefill_tokens']} tokens. {measured['hardware']}."
    )
    title = f"Decoding, {measured['weights']} weights"
    return Table.of(title, list(map(line, measured["rows"])), note, text_columns=2)


def _learning_stages(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Those in which a system learns the task's answers."""
    return [
        stage for name in ("A", "B", "marks", "pointer") if (stage := record["stages"].get(name))
    ]


def _step_kept(stage: dict[str, Any]) -> str:
    kept = stage["best"]["step"] if "best" in stage else stage["steps"]
    return f"{kept:,} of {stage['steps']:,}"
