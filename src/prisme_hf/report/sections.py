"""The report's tables."""

from statistics import fmean
from typing import Any

import pandas as pd

from ..scoring.oracles import is_oracle
from ..scoring.statistics import seed_interval, share_interval
from ..systems.registry import SUBJECT, spec_of
from .decisions import COMPARATOR_RULE
from .evidence import Condition, Evidence
from .table import Table, number, percent
from .verdicts import Verdict

INTERVALS = (
    "Intervals are 95 %: across seeds where there are several, and else over items. All seeds "
    "answer the same items, so an interval across seeds leaves out the sampling of items."
)
_EXAMPLES = 8


def score(frame: pd.DataFrame, interval: bool = False) -> str:
    """Exact match in percent, as the mean over seeds."""
    if not len(frame):
        return "-"
    across = seed_interval(frame.groupby("seed")["correct"].mean())
    if not interval:
        return percent(across.mean)
    bounds = (
        (max(0, across.low), min(1, across.high))
        if across.low is not None and across.high is not None
        else share_interval(int(frame["correct"].sum()), len(frame))
    )
    return f"{percent(across.mean)} [{', '.join(map(percent, bounds))}]"


def mean_actions(frame: pd.DataFrame) -> float:
    return frame["actions"].sum() / max(1, frame["tokens"].sum())


def featured(evidence: Evidence) -> list[Condition]:
    """Each system at its main schedule and its controller."""
    shown = (evidence.config.evaluation.schedules[0], "value")
    own = ("uniform", "random", "fixed", "entropy", "norm", "value-stop")
    return [
        c
        for c in evidence.conditions
        if c.router == "none"
        or (c.budget and not is_oracle(c.router) and (c.router in shown or c.router not in own))
    ]


def verdict_table(verdicts: list[Verdict]) -> Table:
    rows = [
        [verdict.claim, verdict.status, verdict.reason, verdict.figures] for verdict in verdicts
    ]
    note = (
        f"Pooled over the iid, template and depth regimes. {COMPARATOR_RULE} "
        "H5 holds by construction, and so do the latency conditions wherever the editor is small "
        "beside the backbone. The other hypotheses' texts are not available, and get no verdict."
    )
    return Table("Verdicts", ["claim", "verdict", "why", "figures"], rows, note, text_columns=4)


def results_table(
    evidence: Evidence, conditions: list[Condition], intervals: bool = False
) -> Table:
    splits = evidence.splits
    rows = []
    guesses = {split: fmean(evidence.guesses[split].values()) for split in splits}
    pooled = fmean(guesses[split] for split in evidence.pooled) if evidence.pooled else None
    rows.append(["best guess", *map(percent, guesses.values()), percent(pooled), "-", "-"])
    for condition in conditions:
        cells = [score(evidence.select(condition, [split]), intervals) for split in splits]
        timing = evidence.timing(condition)
        actions = mean_actions(evidence.select(condition, splits[:1]))
        rows.append(
            [
                str(condition),
                *cells,
                score(evidence.select(condition), intervals),
                number(actions),
                number(timing["ratio"] if timing else None),
            ]
        )
    note = (
        f"Exact match (%) of greedy generation. Actions are per token on {splits[0]}, EOS left "
        "out. Latency is per token at batch 1, in units of the backbone's. "
    )
    columns = ["system", *(split.split("_")[1] for split in splits), "pooled", "actions", "latency"]
    tier = "development" if evidence.is_exploratory else "test"
    title = f"{'Controls' if intervals else 'Results'} on the {tier} splits"
    return Table(title, columns, rows, note + INTERVALS * intervals)


def family_table(evidence: Evidence) -> Table:
    split = evidence.splits[0]
    guesses = evidence.guesses[split]
    rows = [["best guess", *map(percent, guesses.values())]]
    for condition in featured(evidence):
        frame = evidence.select(condition, [split])
        rows.append(
            [str(condition), *(score(frame[frame["family"] == family], True) for family in guesses)]
        )
    return Table(f"Families on {split}", ["system", *guesses], rows, INTERVALS)


def depth_tables(evidence: Evidence) -> list[Table]:
    splits = [split for split in evidence.splits if split.endswith(("iid", "depth"))]
    depths = sorted(set(evidence.frame.loc[evidence.frame["split"].isin(splits), "depth"]))
    accuracy = []
    actions = []
    for condition in featured(evidence):
        frame = evidence.select(condition, splits)
        accuracy.append(
            [str(condition), *(score(frame[frame["depth"] == depth], True) for depth in depths)]
        )
        if condition[:2] == (SUBJECT, "value"):
            for family, group in frame.groupby("family"):
                actions.append(
                    [
                        str(family),
                        *(number(mean_actions(group[group["depth"] == d])) for d in depths),
                    ]
                )
    columns = [f"depth {depth:.0f}" for depth in depths]
    return [
        Table(
            "Accuracy by depth",
            ["system", *columns],
            accuracy,
            "Depths 5 and 6 are never trained on.",
        ),
        Table("The controller's actions by depth", ["family", *columns], actions),
    ]


def skills_table(evidence: Evidence) -> Table:
    """Choosing pairs apart from stopping, and what the oracles leave."""
    rows = []
    ours = {c.router: c for c in evidence.conditions if c.system == SUBJECT}
    if "value" in ours and "value-stop" in ours and len(evidence.select(ours["value"])):
        across, within = evidence.difference(ours["value"], ours["value-stop"])
        shown = across if len(within) > 1 else next(iter(within.values()))
        spent = " against ".join(
            number(mean_actions(evidence.select(ours[r]))) for r in ("value", "value-stop")
        )
        rows.append(
            [
                f"learned minus random pairs, both with learned stopping ({spent} actions)",
                shown.format(100),
            ]
        )
    for name in ("oracle1", "oracle2"):
        if name in ours and len(oracle := evidence.select(ours[name], evidence.splits)):
            rivals = {
                name: ours[name],
                "its noise control": ours[f"{name}-noise"],
                "random pairs": Condition(SUBJECT, "random", ours[name].budget),
                "the value router": ours.get("value"),
            }
            for label, rival in rivals.items():
                if rival and rival in evidence.groups:
                    frame = evidence.groups[rival]
                    subsample = frame[frame["id"].isin(oracle["id"])]
                    rows.append(
                        [
                            f"{label}, on {name}'s {oracle['id'].nunique()} items",
                            score(subsample, True),
                        ]
                    )
    note = (
        "Oracles see the target: they are ceilings. A noise control is the best of as many random "
        "perturbations of the same size: what it gains over random pairs is mere selection."
    )
    return Table("Choosing pairs, and the oracles", ["comparison", "exact match"], rows, note)


def language_table(evidence: Evidence) -> Table:
    frame = pd.DataFrame(evidence.language)
    rows = []
    if len(frame):
        means = frame.groupby(["system", "router", "budget"], sort=False)[
            ["cross_entropy", "mean_actions"]
        ].mean()
        frozen = means["cross_entropy"].iloc[0]
        for key, (loss, actions) in means.iterrows():
            rows.append(
                [
                    str(Condition(*key)),
                    number(loss, 4),
                    f"{loss / frozen - 1:+z.2%}",
                    number(actions),
                ]
            )
    is_written = not evidence.config.corpus
    text = "held-out text that the backbone wrote" if is_written else "the held-out corpus"
    return Table(f"Cross-entropy on {text}", ["system", "nats", "change", "actions"], rows)


def seconds(record: dict[str, Any]) -> float:
    return sum(stage["seconds"] for stage in record["stages"].values())


def systems_table(evidence: Evidence) -> Table:
    rows = []
    for system in evidence.config.systems:
        if records := evidence.records(system):
            first = records[0]
            main = first["stages"].get("A") or first["stages"].get("B") or {}
            sizes = [first["parameters"], first["added_parameters"]]
            exposure = [main.get("examples", 0), main.get("tokens", 0)]
            rows.append(
                [
                    system,
                    spec_of(system).inference,
                    " ".join(str(record["seed"]) for record in records),
                    main.get("stream_hash", "")[:8],
                    *(f"{count:,}" for count in sizes + exposure),
                ]
            )
    columns = [
        "system",
        "inference",
        "seeds",
        "stream",
        "parameters",
        "added",
        "examples",
        "tokens",
    ]
    note = "Figures are the first seed's. Systems with one stream hash saw the same batches."
    return Table("Systems", columns, rows, note, text_columns=4)


def cost_table(evidence: Evidence) -> Table:
    rows = []
    for job, record in evidence.training.items():
        if main := record["stages"].get("A") or record["stages"].get("B"):
            kept = main["best"]["step"] if "best" in main else main["steps"]
            costs = (seconds(record), record.get("core_seconds"), record["peak_memory_mb"])
            rows.append(
                [str(job), f"{kept:,} of {main['steps']:,}", *(number(n, 0) for n in costs)]
            )
    note = (
        "An editor's cost covers the backbone's states and all its stages. The core-seconds of "
        "lora-tuned cover only its chosen rate, up to the step kept."
    )
    columns = ["system", "step kept", "seconds", "core-seconds", "peak MB"]
    return Table("Cost of training", columns, rows, note)


def examples_table(evidence: Evidence) -> Table:
    shown = [c for c in featured(evidence) if c.router in ("none", "value")]
    frames = [
        evidence.select(c, evidence.splits[:1])
        .dropna(subset="answer")
        .drop_duplicates("id")
        .set_index("id")
        for c in shown
    ]
    rows = (
        [
            [
                str(item["prompt"]),
                str(item["answer"]),
                *(str(frame["text"].get(identifier, "-")) for frame in frames),
            ]
            for identifier, item in frames[0].iloc[::3].head(_EXAMPLES).iterrows()
        ]
        if frames
        else []
    )
    columns = ["prompt", "answer", *map(str, shown)]
    return Table("Some items", columns, rows, text_columns=len(columns))
