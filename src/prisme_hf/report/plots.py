"""The report's figures, as SVG."""

import io
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..evaluation.prediction import is_oracle
from .abstention import ranked_answers, running_accuracy
from .scores import Condition, Scores, mean_actions

Point = tuple[float, float]
_STYLE = {"svg.hashsalt": "prisme", "axes.spines.top": False, "axes.spines.right": False}


def accuracy_against_actions(scores: Scores) -> str | None:
    if scores.predictions["answer"].isna().all():  # plain text
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((10, 3.8), layout="constrained")
        panels = figure.subplots(1, len(scores.splits), sharey=True, squeeze=False)[0]
        for axes, split in zip(panels, scores.splits, strict=True):
            _draw(axes, scores, [split], lambda _, frame: mean_actions(frame))
            if guesses := scores.guesses[split].values():
                axes.axhline(100 * fmean(guesses), color="grey", linestyle=":", label="best guess")
            axes.set(title=split, xlabel="actions per token")
        panels[0].set(ylabel="exact match (%)", ylim=(0, 100))
        figure.legend(
            *panels[0].get_legend_handles_labels(),
            loc="outside lower center",
            ncols=5,
            frameon=False,
        )
        return _svg(figure)


def quality_against_latency(scores: Scores) -> str | None:
    if not (scores.latency and scores.pooled):
        return None

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((10, 4.2), layout="constrained")
        axes = figure.subplots()
        edge = frontier(_draw(axes, scores, scores.pooled, lambda c, _: scores.latency_of(c)))
        axes.step(
            *zip(*edge, strict=True), where="post", color="black", linewidth=0.7, label="frontier"
        )
        axes.set(
            xlabel="latency per token, in units of the backbone's", ylabel="pooled exact match (%)"
        )
        figure.legend(loc="outside right center", frameon=False)
        return _svg(figure)


def accuracy_against_share_answered(scores: Scores) -> str | None:
    if scores.is_preregistered or ranked_answers(scores, scores.after).empty:
        return None
    curves = {c.system: running_accuracy(ranked_answers(scores, c)) for c in scores.defaults}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((10, 3.4), layout="constrained")
        axes = figure.subplots()
        for system, accuracy in curves.items():
            if len(accuracy):
                shares = np.arange(1, len(accuracy) + 1) / len(accuracy)
                axes.plot(100 * shares, 100 * accuracy, label=system)
        axes.set(xlabel="rows answered, the most probable first (%)", ylabel="exact match (%)")
        axes.set(xlim=(0, 100), ylim=(0, 102))
        figure.legend(loc="outside right center", frameon=False)
        return _svg(figure)


def learning_curves(scores: Scores) -> str | None:
    """A column for each part that was checked on validation rows, with a line for each seed."""
    parts = defaultdict(list)
    for job, record in scores.training.items():
        for name, stage in record["stages"].items():
            if stage.get("checks"):
                is_glance = name == "B" and "marks" in record["stages"]
                part = "glance" if is_glance else "" if name in ("A", "B") else name
                parts[f"{job.system} {part}".strip()].append(stage)
    if not parts:
        return None
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((10, 4.6), layout="constrained")
        panels = figure.subplots(2, len(parts), sharex="col", squeeze=False)
        for (losses, matches), (title, stages) in zip(panels.T, parts.items(), strict=True):
            for seed, stage in enumerate(stages):
                checks = pd.DataFrame(stage["checks"])
                for axes, values in (
                    (losses, checks["loss"]),
                    (matches, 100 * checks["exact_match"]),
                ):
                    axes.plot(checks["step"], values, marker=".", color=f"C{seed}")
                    if "best" in stage:
                        axes.axvline(stage["best"]["step"], color=f"C{seed}", linestyle=":")
            losses.set(title=title)
            matches.set(xlabel="step (dotted: kept)", ylim=(0, 102))
        panels[0, 0].set(ylabel="validation loss")
        panels[1, 0].set(ylabel="exact match (%)")
        return _svg(figure)


def frontier(points: list[Point]) -> list[Point]:
    """The (cost, quality) points that nothing as cheap surpasses."""
    edge: list[Point] = []
    for point in sorted(points, key=lambda point: (point[0], -point[1])):
        if not edge or point[1] > edge[-1][1]:
            edge.append(point)
    return edge


def _draw(
    axes: Axes,
    scores: Scores,
    splits: list[str],
    cost: Callable[[Condition, pd.DataFrame], float | None],
) -> list[Point]:
    """A line for each schedule and a mark for each other system. Oracles are never drawn."""
    series: dict[str, list[Point]] = defaultdict(list)
    for condition in scores.conditions:
        frame = scores.select(condition, splits)
        if (
            len(frame)
            and not is_oracle(condition.router)
            and (x := cost(condition, frame)) is not None
        ):
            name = condition.system if condition.router == "none" else " ".join(condition[:2])
            series[name].append((x, 100 * frame["correct"].mean()))
    for number, (name, points) in enumerate(series.items()):
        is_ours = name == "prisme value"
        is_line = len(points) > 1
        marker = "*" if is_ours else "o" if is_line else "sD^v"[number % 4]
        size = 14 if is_ours else 4 if is_line else 6
        colour = "black" if is_ours else f"C{number}"
        axes.plot(
            *zip(*points, strict=True),
            marker=marker,
            markersize=size,
            color=colour,
            label=name,
            zorder=2 + is_ours,
            linestyle="-" if is_line else "",
        )
    return [point for points in series.values() for point in points]


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
