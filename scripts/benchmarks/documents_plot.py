"""Exact match against the length of the text, from the results of `documents.py`.

python scripts/benchmarks/documents_plot.py results/documents docs/lengths.png
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from documents import percent
from matplotlib import colormaps
from matplotlib.figure import Figure
from panel_table import read_tasks

from prisme_hf.model.settings import STUDY_BUDGETS


def plot(tasks: dict[str, dict[str, Any]]) -> Figure:
    """A panel for each task. Lines are the marks alone, and a ring is the whole adapter."""
    figure = Figure((8, 3.2), dpi=130, layout="constrained")
    (panels,) = figure.subplots(1, len(tasks), sharey=True, squeeze=False)
    for axes, (name, task) in zip(panels, tasks.items(), strict=True):
        lengths = list(task["lengths"].values())
        tokens = [scores["tokens"] for scores in lengths]
        for number, budget in enumerate(STUDY_BUDGETS):
            exact = [percent(scores["marks_alone"][str(budget)]) for scores in lengths]
            label = f"marks alone, {budget} action{'s' * (budget > 1)}"
            axes.plot(
                tokens, exact, "o-", color=colormaps["viridis"](number / 4), label=label, ms=3
            )
        whole = [(s["tokens"], percent(s["adapter"])) for s in lengths if "adapter" in s]
        rings = np.reshape(whole, (-1, 2)).T
        axes.plot(*rings, "ko", mfc="none", ms=9, label="adapter, as it answers")
        axes.set(title=name, xscale="log", xlabel="tokens of text", ylim=(0, 105))
        axes.set_xticks([100, 1000, 8000], ["100", "1,000", "8,000"])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("exact match (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside right center")
    return figure


if __name__ == "__main__":
    plot(read_tasks(Path(sys.argv[1]))).savefig(sys.argv[2])
