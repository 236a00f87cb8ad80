"""Quality against the cost of training, from the stored results of `task_panel.py`.

python scripts/benchmarks/panel_plot.py results/panel docs/cost.png
"""

import sys
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from panel_table import DEFAULT, LORA, by_seed, read_tasks, timed_costs


def plot(folder: Path) -> Figure:
    figure = Figure((7, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for number, (name, task) in enumerate(read_tasks(folder).items()):
        split = next(iter(task["new_wording"]))
        minutes = [seconds / 60 for seconds in timed_costs(task)]
        scores = [
            100 * fmean(int(digit) for row in by_seed(task, split, c) for digit in row["correct"])
            for c in (DEFAULT, LORA)
        ]
        colour = f"C{number}"
        axes.plot(minutes, scores, color=colour, linewidth=1)
        axes.plot(minutes[0], scores[0], "o", color=colour, markersize=8)
        axes.plot(minutes[1], scores[1], "s", color=colour, markerfacecolor="white")
        axes.annotate(name, (minutes[1], scores[1]), (7, -3), textcoords="offset points", c=colour)
    axes.plot([], [], "ko", markersize=8, label="PRISME")
    axes.plot([], [], "ks", markerfacecolor="white", label="tuned LoRA")
    axes.set(
        xlabel="training, in minutes of one CPU core", ylabel="exact match (%)", ylim=(50, 100)
    )
    axes.set_xlim(0, 1.15 * axes.get_xlim()[1])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right", ncols=2)
    return figure


if __name__ == "__main__":
    plot(Path(sys.argv[1])).savefig(sys.argv[2])
