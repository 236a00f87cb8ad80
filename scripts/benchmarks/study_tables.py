"""The manual's tables of a study on the suite, from what `keep_scores.py` has kept of it."""

from pathlib import Path
from typing import Any

import pandas as pd
from panel_table import markdown

from prisme_hf.evaluation.statistics import Interval
from prisme_hf.report.scores import Condition
from prisme_hf.storage import read_json
from prisme_hf.suite.splits import REGIMES

CONDITION = list(Condition._fields)
POOLED = [regime for regime in REGIMES if regime != "compose"]
BUDGETS = (1, 2, 4, 8)
WITHOUT_DIAL = ("frozen", "matched", "continued", "lora", "lora-tuned")
SHOWN = {
    **{f"`{name}`": (name, "none", 0) for name in WITHOUT_DIAL},
    **{f"PRISME, budget {n}": ("prisme", "uniform", n) for n in BUDGETS},
    **{f"PRISME, `{r}`": ("prisme", r, 8) for r in ("entropy", "norm", "value-stop", "value")},
    "`dense`, budget 8": ("dense", "uniform", 8),
    "`dense`, `value`": ("dense", "value", 8),
    "`recurrent`, budget 8": ("recurrent", "uniform", 8),
    "`recurrent`, `value`": ("recurrent", "value", 8),
}


def scores(folder: Path) -> str:
    """Means over the seeds that are scored, and the controller's paired lead over each row."""
    results = read_json(folder / "results.json")
    rows = pd.DataFrame(results["rows"])
    rows["regime"] = rows["split"].str.partition("_")[2]
    groups = dict(list(rows.groupby(CONDITION)))
    standings = {Condition.of(row): row for row in results["standings"]}
    guesses = {split.partition("_")[2]: pd.Series(g) for split, g in results["guesses"].items()}
    table = {"best guess": {regime: f"{100 * guesses[regime].mean():.1f}" for regime in REGIMES}}
    for label, condition in SHOWN.items():
        if condition not in groups:
            continue
        own = groups[condition]
        by_seed = own.pivot(index="seed", columns="regime", values="exact_match")
        pooled = by_seed[POOLED].mean(axis=1)
        lead, latency = (standings[condition][key] for key in ("lead", "latency"))
        table[label] = {regime: f"{100 * by_seed[regime].mean():.1f}" for regime in REGIMES} | {
            "pooled": f"{100 * pooled.mean():.1f}",
            "the controller's lead": _points(Interval(**lead)) if lead else "",
            "actions": f"{own.loc[own['regime'].isin(POOLED), 'mean_actions'].mean():.1f}",
            "latency": f"{latency:.2f}" if latency else "",
            "seeds": str(len(pooled)),
        }
    return _filled_columns(table)


def verdicts(folder: Path) -> str:
    judged = _verdicts(folder, "Meaningful", "H")
    return markdown({key: {v["claim"]: v[key] for v in judged} for key in ("status", "reason")})


def meetings(folder: Path) -> str:
    """The controller minus each setting that a verdict rests on."""
    table = {
        f"`{Condition(**met['setting'])}`": {
            "across seeds": Interval(**met["quality"]).format(100),
            "across seeds and items": Interval(**met["seeds_and_items"]).format(100),
            "latency over its": f"{met['latency_ratio']['mean']:.2f}",
            "at each seed": " ".join(f"{r:.2f}" for r in met.get("latency_by_seed", {}).values()),
        }
        for verdict in _verdicts(folder, "Meaningful")
        for met in verdict["numbers"].get("settings", ())
    }
    return _filled_columns(table)


def deep_problems(folder: Path) -> str:
    """Each seed against what the second pre-registration expects of its controller."""
    rows = pd.DataFrame(read_json(folder / "results.json")["rows"])
    table = {}
    for seed, own in rows[rows["system"] == "prisme"].groupby("seed"):
        own = own.set_index(["split", "router", "budget"])
        shallow, deep = (own["mean_actions"][f"test_{r}", "value", 8] for r in ("iid", "depth"))
        controller, eight, four = (
            100 * own["exact_match"]["test_depth", *dial]
            for dial in (("value", 8), ("uniform", 8), ("uniform", 4))
        )
        is_met = shallow < deep < 8 and abs(controller - eight) <= 3 and controller > four
        table[f"seed {seed}"] = {
            "actions on `iid`": f"{shallow:.1f}",
            "actions on `depth`": f"{deep:.1f}",
            "exact match on `depth`": f"{controller:.1f}",
            "at budget 8": f"{eight:.1f}",
            "at budget 4": f"{four:.1f}",
            "expectations": "met" if is_met else "not met",
        }
    return _filled_columns(table)


def _filled_columns(rows: dict[str, dict[str, str]]) -> str:
    cells = pd.DataFrame(rows).T.fillna("")
    return markdown(cells.loc[:, cells.ne("").any()].to_dict())


def _verdicts(folder: Path, *openings: str) -> list[dict[str, Any]]:
    judged = read_json(folder / "results.json")["verdicts"]
    return [verdict for verdict in judged if verdict["claim"].startswith(openings)]


def _points(lead: Interval) -> str:
    return lead.format(100) if lead.count > 1 else f"{100 * lead.mean:+.1f}"
