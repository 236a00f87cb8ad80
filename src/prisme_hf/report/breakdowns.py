"""Where an adapter goes wrong on a user's task: by group, by label, and answer by answer."""

import re
from collections import Counter

import pandas as pd

from .rendering import Table, number, percent
from .scores import Scores, mean_actions

_CONFUSIONS = 10
_WRONG_ANSWERS = 20
_PROMPT_CHARACTERS = 400
_QUESTION = re.compile(r"^[^\n]*[?\uff1f]", re.MULTILINE)  # a line, up to its last question mark


def group_table(scores: Scores, split: str) -> Table:
    """Scores and actions for each value of the user's column."""
    assert scores.grouping
    column, by_split = scores.grouping
    groups = by_split[split]
    frames = [scores.select(condition, [split]) for condition in scores.defaults]
    ours = scores.select(scores.after, [split])
    is_text = ours["answer"].isna().all()

    def within(frame: pd.DataFrame, group: str) -> pd.DataFrame:
        return frame[frame["id"].map(groups) == group]

    def scored(frame: pd.DataFrame) -> str:
        if is_text:
            return number(frame["loss"].mean(), 3)
        return percent(frame.dropna(subset="answer")["correct"].mean())

    rows = [
        [
            group,
            f"{count:,}",
            *(scored(within(frame, group)) for frame in frames),
            number(None if is_text else mean_actions(within(ours, group))),
        ]
        for group, count in sorted(Counter(groups.values()).items(), key=lambda g: in_order(g[0]))
    ]
    columns = [column, "rows", *(condition.system for condition in scores.defaults), "actions"]
    return Table(f"{'Loss' if is_text else 'Exact match (%)'} on {split}, by group", columns, rows)


def confusions(scores: Scores) -> list[tuple[str, str, int]]:
    """(the right label, the one given, how many rows), the commonest first."""
    wrong = _wrong(scores)
    pairs = Counter(zip(wrong["answer"], wrong["prediction"].fillna(""), strict=True))
    return [(*pair, count) for pair, count in pairs.most_common(_CONFUSIONS) if scores.labels]


def confusion_table(scores: Scores) -> Table:
    rows = [[right, given, str(count)] for right, given, count in confusions(scores)]
    title = f"Commonest confusions on {scores.splits[0]}"
    return Table(title, ["right label", "given", "rows"], rows, text_columns=2)


def wrong_answers_table(scores: Scores) -> Table:
    wrong = _wrong(scores)
    lines = []
    for item in wrong.head(_WRONG_ANSWERS).itertuples():
        prompt = _as_text(item.prompt)
        # A question may stand anywhere in a document, so shortening could cut it out.
        questions = _QUESTION.findall(prompt) if len(prompt) > _PROMPT_CHARACTERS else []
        line = {"prompt": _shortened(prompt)}
        line |= {"question": _shortened(questions[-1].strip())} if questions else {}
        lines.append(line | {"right answer": item.answer, "given": item.text})
    note = f"{len(lines)} of the first seed's {len(wrong):,} on {scores.splits[0]}."
    return Table.of("Wrong answers", lines, note, text_columns=4)


def _wrong(scores: Scores) -> pd.DataFrame:
    """Of the first seed, whose adapter is the one that a fit gives."""
    frame = scores.select(scores.after, scores.splits[:1]).dropna(subset="answer")
    return frame[(frame["seed"] == frame["seed"].min()) & ~frame["correct"].astype(bool)]


def _as_text(prompt: str | list[dict[str, str]]) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def _shortened(text: str) -> str:
    half = _PROMPT_CHARACTERS // 2
    return text if len(text) <= _PROMPT_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def in_order(group: str) -> tuple[float, str]:
    """A key for sorting, by which 2 comes before 10, and both before any word."""
    try:
        return float(group), group
    except ValueError:
        return float("inf"), group
