"""The table of scores, for a report and for `prisme eval` alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from .table import Table, number, percent

Row = Mapping[str, Any]  # of results


def scores_table(rows: Sequence[Row]) -> Table:
    """A line for each row of results. A column in which no row has a figure is left out."""
    metrics = dict.fromkeys(name for row in rows for name in row.get("metrics", ()))
    is_one_split = len({row["split"] for row in rows}) == 1
    names = [
        ("split", ["-" if is_one_split else row["split"] for row in rows]),
        ("system", [row["system"] for row in rows]),
        ("router", ["-" if row["router"] == "none" else row["router"] for row in rows]),
    ]
    figures = [
        ("budget", ["-" if row["router"] == "none" else str(row["budget"]) for row in rows]),
        ("exact match %", list(map(exact_match, rows))),
        ("macro-F1 %", [percent(row.get("macro_f1")) for row in rows]),
        ("token F1 %", [percent(row.get("token_f1")) for row in rows]),
        ("answer loss", [number(row["loss"], 3) for row in rows]),
        *((m, [number(row.get("metrics", {}).get(m), 3) for row in rows]) for m in metrics),
        ("actions", [number(row.get("mean_actions")) for row in rows]),
        ("cut short %", [percent(row.get("cut_short")) for row in rows]),
    ]
    names = [(name, cells) for name, cells in names if set(cells) != {"-"}]
    figures = [(name, cells) for name, cells in figures if set(cells) != {"-"}]
    header, columns = zip(*names, *figures, strict=True)
    title = (
        f"Scores on {rows[0]['split']} ({rows[0]['items']:,} items)" if is_one_split else "Scores"
    )
    return Table(title, header, list(zip(*columns, strict=True)), text_columns=len(names))


def exact_match(row: Row) -> str:
    """In percent, with its 95 % interval if the row has one."""
    share = percent(row["exact_match"])
    if row.get("exact_match_low") is None:
        return share
    return f"{share} [{percent(row['exact_match_low'])}, {percent(row['exact_match_high'])}]"
