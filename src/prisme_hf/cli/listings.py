"""The table that `bench` prints."""

from collections.abc import Mapping
from typing import Any

from ..report.table import Table, number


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
