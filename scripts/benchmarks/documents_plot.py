"""Exact match against the length of the text, from the results of `documents.py`.

python scripts/benchmarks/documents_plot.py results/documents docs/lengths.png
"""

import sys
from pathlib import Path
from typing import Any

from documents_table import by_length, families, pooled
from matplotlib import colormaps
from matplotlib.figure import Figure
from panel_table import DEFAULT, LORA

from prisme_hf.model.settings import STUDY_BUDGETS

LINES = {
    **{
        ("prisme", "uniform", budget): {
            "label": f"{budget} action{'s' * (budget > 1)}",
            "color": colormaps["viridis"](number / len(STUDY_BUDGETS)),
            "marker": ".",
        }
        for number, budget in enumerate(STUDY_BUDGETS)
    },
    DEFAULT: {"label": "controller", "color": "k", "marker": "o", "mfc": "none", "ms": 9, "ls": ""},
    LORA: {"label": "tuned LoRA", "color": "tab:red", "marker": "x", "ls": "--"},
}


def panels_of(results: Path) -> dict[str, list[dict[str, Any]]]:
    """Each family of tasks; and alone, those that have a LoRA where the whole family has none."""
    groups = {}
    for title, family in families(results).items():
        groups[title] = list(family.values())
        if not pooled(groups[title], LORA):
            groups |= {name: [task] for name, task in family.items() if by_length(task, LORA)}
    return groups


def plot(groups: dict[str, list[dict[str, Any]]]) -> Figure:
    """A panel for each group of tasks, with the mean over its tasks and their seeds."""
    figure = Figure((9, 3.2), dpi=130, layout="constrained")
    (panels,) = figure.subplots(1, len(groups), sharey=True, squeeze=False)
    drawn = {}
    for axes, (title, tasks) in zip(panels, groups.items(), strict=True):
        for condition, style in LINES.items():
            scores = pooled(tasks, condition)
            if points := [(each.tokens, 100 * each.correct.mean()) for each in scores]:
                (drawn[condition],) = axes.plot(*zip(*points, strict=True), **style)
        axes.set(title=title, xscale="log", xlabel="tokens of text", ylim=(0, 105))
        axes.set_xticks([100, 1000, 8000], ["100", "1,000", "8,000"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("exact match (%)")
    figure.legend(handles=list(drawn.values()), frameon=False, loc="outside right center")
    return figure


if __name__ == "__main__":
    plot(panels_of(Path(sys.argv[1]))).savefig(sys.argv[2])
