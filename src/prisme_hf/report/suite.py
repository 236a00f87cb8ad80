"""The tables of the pre-registered study, which break the suite down."""

from statistics import fmean

import pandas as pd

from ..evaluation.prediction import is_oracle
from ..evaluation.statistics import seed_interval, share_interval
from ..methods.registry import SUBJECT
from .decisions import COMPARATOR_RULE
from .rendering import NOTHING, Table, number, percent
from .scores import Condition, Scores, mean_actions
from .verdicts import Verdict

INTERVALS = (
    "Intervals are 95 %: across seeds where there are several, and else over items. All seeds "
    "answer the same items, so an interval across seeds leaves out the sampling of items."
)
_EXAMPLES = 8


def exact_match(frame: pd.DataFrame, with_interval: bool = True) -> str:
    """In percent, as the mean over seeds."""
    if not len(frame):
        return percent(None)
    across = seed_interval(frame.groupby("seed")["correct"].mean())
    if not with_interval:
        return percent(across.mean)
    if across.low is None or across.high is None:
        return percent(across.mean, *share_interval(frame["correct"].mean(), [1] * len(frame)))
    return percent(across.mean, max(0, across.low), min(1, across.high))


def featured(scores: Scores) -> list[Condition]:
    """Each system at its main schedule and its controller."""
    shown = (scores.config.evaluation.schedules[0], "value")
    own = ("uniform", "random", "fixed", "entropy", "norm", "value-stop")
    return [
        c
        for c in scores.conditions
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


def results_table(scores: Scores, conditions: list[Condition], intervals: bool = False) -> Table:
    regimes = {split.split("_")[1]: [split] for split in scores.splits} | {"pooled": scores.pooled}
    guesses = {split: fmean(scores.guesses[split].values()) for split in scores.splits}
    lines = [{"system": "best guess"}]
    for regime, splits in regimes.items():
        lines[0][regime] = percent(fmean(map(guesses.__getitem__, splits)) if splits else None)
    for condition in conditions:
        line = {"system": str(condition)}
        for regime, splits in regimes.items():
            line[regime] = exact_match(scores.select(condition, splits), intervals)
        line["actions"] = number(mean_actions(scores.select(condition, scores.splits[:1])))
        line["latency"] = number(scores.latency_of(condition))
        lines.append(line)
    note = (
        f"Exact match (%) of greedy generation. Actions are per token on {scores.splits[0]}, EOS "
        "left out. Latency is per token at batch 1, in units of the backbone's. "
    )
    tier = "development" if scores.is_exploratory else "test"
    title = f"{'Controls' if intervals else 'Results'} on the {tier} splits"
    return Table.of(title, lines, note + INTERVALS * intervals)


def family_table(scores: Scores) -> Table:
    split = scores.splits[0]
    guesses = scores.guesses[split]
    rows = [["best guess", *map(percent, guesses.values())]]
    for condition in featured(scores):
        frame = scores.select(condition, [split])
        cells = [exact_match(frame[frame["family"] == family]) for family in guesses]
        rows.append([str(condition), *cells])
    return Table(f"Families on {split}", ["system", *guesses], rows, INTERVALS)


def depth_tables(scores: Scores) -> list[Table]:
    splits = [split for split in scores.splits if split.endswith(("iid", "depth"))]
    depths = sorted(set(scores.predictions.loc[scores.predictions["split"].isin(splits), "depth"]))

    def by_depth(frame: pd.DataFrame) -> list[pd.DataFrame]:
        return [frame[frame["depth"] == depth] for depth in depths]

    accuracy = []
    actions = []
    for condition in featured(scores):
        frame = scores.select(condition, splits)
        accuracy.append([str(condition), *map(exact_match, by_depth(frame))])
        if condition[:2] == (SUBJECT, "value"):
            for family, group in frame.groupby("family"):
                actions.append([str(family), *map(number, map(mean_actions, by_depth(group)))])
    columns = [f"depth {depth:.0f}" for depth in depths]
    note = "Depths 5 and 6 are never trained on."
    return [
        Table("Accuracy by depth", ["system", *columns], accuracy, note),
        Table("The controller's actions by depth", ["family", *columns], actions),
    ]


def skills_table(scores: Scores) -> Table:
    """Choosing pairs apart from stopping, and what the oracles leave."""
    rows = []
    ours = {c.router: c for c in scores.conditions if c.system == SUBJECT}
    if "value" in ours and "value-stop" in ours and len(scores.select(ours["value"])):
        pair = (ours["value"], ours["value-stop"])
        across, within = scores.difference(*pair)
        shown = across if len(within) > 1 else next(iter(within.values()))
        spent = " against ".join(number(mean_actions(scores.select(each))) for each in pair)
        label = f"learned minus random pairs, both with learned stopping ({spent} actions)"
        rows.append([label, shown.format(100)])
    for name in ("oracle1", "oracle2"):
        if name in ours and len(items := scores.select(ours[name], scores.splits)["id"].unique()):
            rivals = {
                name: ours[name],
                "its noise control": ours[f"{name}-noise"],
                "random pairs": Condition(SUBJECT, "random", ours[name].budget),
                "the value router": ours.get("value"),
            }
            for label, rival in rivals.items():
                if rival and rival in scores.groups:
                    frame = scores.groups[rival]
                    cell = exact_match(frame[frame["id"].isin(items)])
                    rows.append([f"{label}, on {name}'s {len(items)} items", cell])
    note = (
        "Oracles see the target: they are ceilings. A noise control is the best of as many random "
        "perturbations of the same size: what it gains over random pairs is mere selection."
    )
    return Table("Choosing pairs, and the oracles", ["comparison", "exact match"], rows, note)


def examples_table(scores: Scores) -> Table:
    answers = {
        str(c): scores.select(c, scores.splits[:1]).drop_duplicates("id").set_index("id")
        for c in featured(scores)
        if c.router in ("none", "value")
    }
    items = next(iter(answers.values()), pd.DataFrame()).iloc[::3].head(_EXAMPLES)
    lines = [
        {"prompt": str(item["prompt"]), "answer": str(item["answer"])}
        | {name: str(own["text"].get(identifier, NOTHING)) for name, own in answers.items()}
        for identifier, item in items.iterrows()
    ]
    return Table.of("Some items", lines, text_columns=2 + len(answers))
