"""Exact match against actions, for each number of hops, from the results of `task_panel.py`.

python scripts/benchmarks/panel_plot.py results/panel/paths.json docs/hops.png
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray
from panel_table import LORA, Condition, by_seed, digits_as_flags

from prisme_hf.storage import read_json

BUDGETS = (1, 2, 4, 8)


def score(
    task: dict[str, Any], split: str, condition: Condition, items: NDArray[np.bool_]
) -> float:
    seeds = by_seed(task, split, condition)
    return 100 * float(np.mean([digits_as_flags(seed["correct"])[items] for seed in seeds]))


def plot(task: dict[str, Any]) -> Figure:
    """The first split has the depths that were trained on. A cross is LoRA's level."""
    figure = Figure((7, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    for number, (split, digits) in enumerate(task["hops"].items()):
        hops = np.array(list(map(int, digits)))
        for count in np.unique(hops):
            items = hops == count
            colour = colormaps["viridis"](count / 9)
            scores = [score(task, split, ("prisme", "uniform", n), items) for n in BUDGETS]
            label = f"{count} hop{'s' * int(count > 1)}{', never trained on' * bool(number)}"
            axes.plot(BUDGETS, scores, "o--" if number else "o-", color=colour, label=label, ms=4)
            if LORA[0] in task["systems"]:
                axes.plot(10, score(task, split, LORA, items), "x", color=colour)
    ticks = dict(zip(BUDGETS, map(str, BUDGETS), strict=True))
    ticks |= {10: "LoRA"} if LORA[0] in task["systems"] else {}
    axes.set(xscale="log", xlabel="actions for each token", ylabel="exact match (%)", ylim=(0, 102))
    axes.set_xticks(list(ticks), ticks.values())
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    return figure


if __name__ == "__main__":
    plot(read_json(Path(sys.argv[1]))).savefig(sys.argv[2])
