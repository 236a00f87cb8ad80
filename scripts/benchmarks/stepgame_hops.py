"""Where systems fail on StepGame: the panel's stored item scores, by the shape of the question.

python scripts/benchmarks/stepgame_hops.py TASKS/stepgame results/panel/stepgame.json
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from panel_table import CONDITIONS, by_seed, digits_as_flags
from scipy.sparse.csgraph import shortest_path
from tabulate import tabulate

from prisme_hf.storage import read_json
from prisme_hf.tasks.sources import read_examples

SHOWN = ("PRISME, budget 1", "PRISME, budget 8", "`lora-tuned`")
_AGENT = re.compile(r"\b[A-Z]\b")


def shape_of(prompt: str) -> str | None:
    """How far apart the story puts the two agents asked about; None if it does not link them."""
    story, question, _ = prompt.split("\n")
    first, second = _AGENT.findall(question)
    links = np.zeros((26, 26))
    for sentence in story.split(". "):
        agents = [ord(agent) - ord("A") for agent in _AGENT.findall(sentence)]
        links[np.ix_(agents, agents)] = 1
    hops = shortest_path(links)[ord(first) - ord("A"), ord(second) - ord("A")]
    if not np.isfinite(hops):
        return None
    if hops > 1:
        return f"{hops:.0f} hops" if hops < 4 else "4 or 5 hops"
    sentence = next(s for s in story.split(". ") if {first, second} <= set(_AGENT.findall(s)))
    told_first = next(agent for agent in _AGENT.findall(sentence) if agent in (first, second))
    return "1 hop, asked as told" if told_first == first else "1 hop, asked in reverse"


def table(task_folder: Path, results: Path) -> str:
    task = read_json(results)
    scores: dict[str, list[list[float]]] = defaultdict(list)
    for split in task["new_wording"]:
        examples = read_examples(next(task_folder.glob(f"{split}.*")))
        by_system = [
            np.mean([digits_as_flags(row["correct"]) for row in rows], 0)
            for rows in (by_seed(task, split, CONDITIONS[name]) for name in SHOWN)
        ]
        for example, *correct in zip(examples, *by_system, strict=True):
            if shape := shape_of(str(example.prompt)):
                scores[shape].append(correct)
    rows = [[name, len(own), *100 * np.mean(own, 0)] for name, own in sorted(scores.items())]
    return tabulate(rows, ["", "items", *SHOWN], "pipe", floatfmt=".0f")


if __name__ == "__main__":
    print(table(Path(sys.argv[1]), Path(sys.argv[2])))
