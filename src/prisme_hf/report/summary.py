"""The plain lines with which the report of a user's task begins."""

from statistics import fmean
from typing import Any

from ..evaluation.prediction import Score
from ..inference.confidence import calibration_error, error_by_chance
from ..methods.registry import BACKBONE, SUBJECT, spec_of
from ..training.probe import PROBE
from .abstention import ranked_answers, running_accuracy
from .breakdowns import confusions
from .comparisons import interval_of, leading
from .rendering import number, percent
from .scores import FROZEN, Condition, Scores

_NOTABLE_CUT_SHORT = 0.05
_MOSTLY = 0.5


def summary(scores: Scores, comparisons: list[dict[str, Any]]) -> list[str]:
    """`comparisons` are those of the adapter as it answers by default."""
    return [
        *(line for split in scores.splits for line in _before_and_after(scores, split)),
        *_confusion(scores),
        *_thinking(scores),
        *_abstaining(scores),
        *_rivals(scores, comparisons),
        *scores.understated,
        *_other_requests(scores),
        *_other_text(scores),
        *_cost(scores),
    ]


def _before_and_after(scores: Scores, split: str) -> list[str]:
    before = scores.over_seeds(FROZEN, split)
    after = scores.over_seeds(scores.after, split)
    if not (before and after):
        return []
    name = "Loss" if after["exact_match"] is None else "Exact match"
    first = f"{name} on {split} ({after['items']:,} rows): {_score(before)} before, {_score(after)}"
    if after["exact_match"] is None:
        return [f"{first} after."]
    low, high = (percent(after[f"exact_match_{side}"]) for side in ("low", "high"))
    lines = [f"{first} after (95 % interval: {low} to {high})."]
    lines += _no_better_than_a_guess(scores, split, after)
    if scores.labels:
        old, new = (percent(row["macro_f1"]) for row in (before, after))
        lines.append(f"Macro-F1: {old} % before, {new} % after.")
    if scores.has_spans:
        old, new = (percent(row["span_f1"]) for row in (before, after))
        lines.append(f"SQuAD F1: {old} % before, {new} % after.")
    for metric, value in after.get("metrics", {}).items():
        old = number(before.get("metrics", {}).get(metric), 3)
        lines.append(f"{metric}: {old} before, {number(value, 3)} after.")
    if after["cut_short"] > _NOTABLE_CUT_SHORT:
        share = percent(after["cut_short"])
        lines.append(f"{share} % of answers were cut short; --max-new-tokens allows longer ones.")
    return lines + _frozen_cut_short(scores, split)


def _no_better_than_a_guess(scores: Scores, split: str, after: Score) -> list[str]:
    """A gain over the frozen model may only show that the form of an answer was learned."""
    answers = scores.select(FROZEN, [split])["answer"].value_counts()
    share = answers.iloc[0] / answers.sum()
    if answers.iloc[0] == 1 or after["exact_match_low"] > share:
        return []
    return [
        f"That is not clearly better than always answering {answers.index[0]!r}, which scores "
        f"{percent(share)} %. More training rows may help."
    ]


def _frozen_cut_short(scores: Scores, split: str) -> list[str]:
    """Wrong answers that had not even ended their first line might yet have come right."""
    frame = scores.select(FROZEN, [split]).dropna(subset="answer")
    has_one_line = ~frame["text"].str.strip().str.contains("\n")
    is_unfinished = has_one_line | frame["prediction"].isna()
    share = (frame["cut_short"] & ~frame["correct"] & is_unfinished).mean()
    if share < _MOSTLY:
        return []
    return [
        f"The score before may be too low: {percent(share)} % of the frozen model's answers were "
        "cut short, and count as wrong. --max-new-tokens allows longer ones."
    ]


def _abstaining(scores: Scores) -> list[str]:
    ranked = ranked_answers(scores, scores.after)
    if not (half := len(ranked) // 2):
        return []
    error = calibration_error(ranked["probability"], ranked["correct"])
    return [
        f"Confidence: the more probable half of the answers is "
        f"{percent(running_accuracy(ranked)[half - 1])} % right, and the calibration error is "
        f"{number(error, 3)}. On so many rows, exact probabilities would show about "
        f"{number(error_by_chance(ranked['probability']), 3)}."
    ]


def _confusion(scores: Scores) -> list[str]:
    return [
        f"Commonest confusion: {given!r} for {right!r}, in {count} row{'s' * (count > 1)}."
        for right, given, count in confusions(scores)[:1]
    ]


def _thinking(scores: Scores) -> list[str]:
    split = scores.splits[0]
    schedule = scores.config.evaluation.schedules[0]
    fixed = [c for c in scores.attainable(SUBJECT) if c.router == schedule and c.budget]
    rows = [row for c in sorted(fixed) if (row := scores.over_seeds(c, split))]
    default = scores.over_seeds(scores.after, split)
    if len(rows) < 2 or not default:
        return []
    least, *_, most = rows
    line = (
        f"Thinking: {_score(least)} with {least['budget']} action{'s' * (least['budget'] > 1)} "
        f"before each token, and {_score(most)} with {most['budget']}."
    )
    best = max(rows, key=_quality)
    if _score(best) != _score(most):
        line += f" The best budget is {best['budget']}, with {_score(best)}."
    if default["mean_actions"] is None:
        return [line]
    chosen = (
        record["stages"]["D"]["chosen"]["value"] for record in scores.training_records(SUBJECT)
    )
    is_fixed = all(each["settings"].get("value_actions") for each in chosen)
    reason = ": a fixed budget, since choosing for each token did no better" * is_fixed
    return [f"{line} By default it takes {number(default['mean_actions'], 1)}{reason}."]


def _rivals(scores: Scores, comparisons: list[dict[str, Any]]) -> list[str]:
    """Unwelcome ones first. That the model was worse before has been said."""
    lines = []
    default_of = {condition.system: condition for condition in scores.defaults}
    for system, row in leading(comparisons).items():
        is_loss = row["metric"] == "loss"
        bounds = [bound * (-1 if is_loss else 1) for bound in (row["low"] or 0, row["high"] or 0)]
        rank = 0 if max(bounds) < 0 else 2 if min(bounds) > 0 else 1
        outcome = ("beats", "cannot be told from", "trails")[rank]
        interval = interval_of(row)
        gap = f"{interval.format(digits=3)} nats" if is_loss else f"{interval.format(100)} points"
        theirs = scores.over_seeds(default_of[system], row["split"])
        if theirs and (system, outcome) != (BACKBONE, "trails"):
            name = (spec_of(system).title or system) + _probes_rows(scores, system)
            figures = f"it has {_score(theirs)} on {row['split']}, and PRISME minus it is {gap}"
            lines.append((rank, f"{name} {outcome} PRISME: {figures}."))
    return [line for _, line in sorted(lines)]


def _probes_rows(scores: Scores, system: str) -> str:
    """Of many stories, it is given the states of a sample alone."""
    counts = [r["stages"].get("states", {}).get("rows") for r in scores.training_records(SUBJECT)]
    return f", from the states of {counts[0]:,} rows," if system == PROBE and any(counts) else ""


def _other_requests(scores: Scores) -> list[str]:
    rows = scores.unrelated
    shares = {
        system: f"{percent(fmean(own))} %"
        for system in scores.config.systems
        if (own := [row["share"] for row in rows if row["system"] == system])
    }
    if SUBJECT not in shares:
        return []
    return [
        f"Other requests: of {rows[0]['requests']} unrelated ones, the answer began with the "
        f"backbone's very tokens for {_ours_first(shares)}."
    ]


def _other_text(scores: Scores) -> list[str]:
    losses = {
        condition.system: fmean(own)
        for condition in scores.defaults
        if (own := [r["cross_entropy"] for r in scores.language if Condition.of(r) == condition])
    }
    if not {BACKBONE, SUBJECT} <= losses.keys():
        return []
    before = losses.pop(BACKBONE)
    changes = {system: f"{100 * (loss / before - 1):+z.2f} %" for system, loss in losses.items()}
    text = "the held-out corpus" if scores.config.corpus else "text that the backbone wrote"
    return [f"Other text: the loss on {text} changed by {_ours_first(changes)}."]


def _cost(scores: Scores) -> list[str]:
    times = {system: f"{seconds:,.0f} s" for system, seconds in scores.seconds.items()}
    return [
        f"Cost: training took {_ours_first(times)}, and up to {record['peak_memory_mb']:,.0f} MB. "
        f"The adapter has {record['added_parameters']:,} parameters."
        for record in scores.training_records(SUBJECT)[:1]
    ]


def _ours_first(figures: dict[str, str]) -> str:
    others = "; ".join(f"{name}: {figures[name]}" for name in figures if name != SUBJECT)
    return f"{figures[SUBJECT]} ({others})" if others else figures[SUBJECT]


def _quality(row: Score) -> float:
    return -row["loss"] if row["exact_match"] is None else row["exact_match"]


def _score(row: Score) -> str:
    """Plain text has only a loss."""
    is_text = row["exact_match"] is None
    return f"{number(row['loss'], 3)} nats" if is_text else f"{percent(row['exact_match'])} %"
