"""What a user gains by leaving the least probable answers unanswered."""

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .rendering import Table, number, percent
from .scores import Condition, Scores

_SHARES = (1, 0.9, 0.8, 0.7, 0.5, 0.25)


def ranked_answers(scores: Scores, condition: Condition) -> pd.DataFrame:
    """The first seed's on the first split, the most probable first; none without probabilities."""
    frame = scores.select(condition, scores.splits[:1]).dropna(subset="answer")
    frame = frame[frame["seed"] == frame["seed"].min()]
    if "probability" not in frame or frame["probability"].isna().all():
        return frame.iloc[:0]
    probabilities = frame["probability"].astype(float).fillna(0)  # of an answer that was cut short
    frame = frame.assign(probability=probabilities)
    return frame.sort_values("probability", ascending=False, kind="stable")


def running_accuracy(ranked: pd.DataFrame) -> NDArray[np.float64]:
    return ranked["correct"].to_numpy(float).cumsum() / np.arange(1, len(ranked) + 1)


def abstention_table(scores: Scores) -> Table:
    ranked = ranked_answers(scores, scores.after)
    accuracy = running_accuracy(ranked)
    counts = dict.fromkeys(math.ceil(share * len(ranked)) for share in _SHARES if len(ranked))
    rows = [
        [
            percent(n / len(ranked)),
            number(ranked["probability"].iloc[n - 1], 3),
            percent(accuracy[n - 1]),
        ]
        for n in counts
    ]
    columns = ["answered %", "least probability", "exact match %"]
    note = "The first seed's adapter, answering only the rows that it finds most probable."
    return Table(
        f"Accuracy against the share answered, on {scores.splits[0]}", columns, rows, note, 0
    )
