"""The tables that `eval` and `bench` print."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..report.table import Table, number, percent


def scores_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Rows of results, one line each."""
    by_split = len({row["split"] for row in rows}) > 1
    metrics = list(rows[0].get("metrics", ()))
    cells = [
        [
            *[row["split"]] * by_split,
            row["system"],
            *(("-", "-") if row["router"] == "none" else (row["router"], str(row["budget"]))),
            percent(row["exact_match"]),
            percent(row.get("token_f1")),
            number(row["loss"], 3),
            *(number(row["metrics"][name], 3) for name in metrics),
            number(row.get("mean_actions")),
            percent(row.get("cut_short")),
        ]
        for row in rows
    ]
    columns = [
        *["split"] * by_split,
        "system",
        "router",
        "budget",
        "exact match %",
        "token F1 %",
        "answer loss",
        *metrics,
        "actions",
        "cut short %",
    ]
    title = "Scores" if by_split else rows[0]["split"]
    return Table(f"{title} ({rows[0]['items']:,} items)", columns, cells, "", 2 + by_split)


def bench_table(measured: Mapping[str, Any]) -> Table:
    rows = [
        [
            row["path"],
            row["system"]
            + ("" if row["router"] == "none" else f" {row['router']} {row['budget']}"),
            number(row["ms_per_token"]),
            f"{row['ratio']:.3f} [{number(row['ratio_low'], 3)}, {number(row['ratio_high'], 3)}]",
            number(row["mean_actions"], 1),
            number(row["operations"] / 1e6, 1),
            number(row.get("prefill_ms"), 0),
            number(row.get("batch32_tokens_per_second"), 0),
            number(row.get("peak_memory_mb"), 0),
        ]
        for row in measured["rows"]
    ]
    columns = [
        "path",
        "system",
        "ms/token",
        "ratio",
        "actions",
        "MFLOP",
        "prefill ms",
        "tokens/s at 32",
        "peak MB",
    ]
    note = (
        "Medians over prompts at batch 1, with 95 % intervals. A ratio is to the backbone on the "
        f"same path. Prefill reads {measured['prefill_tokens']} tokens. {measured['hardware']}."
    )
    return Table(f"Decoding, {measured['weights']} weights", columns, rows, note, text_columns=2)
