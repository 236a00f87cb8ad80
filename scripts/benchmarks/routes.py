"""Would learned pairs win if slots had to carry the work? An editor in which they do.

prisme run quick adapter_training.steps=2000 --stage data --stage A --out runs/quick
python scripts/benchmarks/routes.py runs/quick --results results/routes.json

An action sees only its two slots, and overwrites the target with the source plus its edit. The
output is read from the last slot written. One editor trains equally on four kinds of route, and
the controller's pairs learn with it, through a straight-through Gumbel softmax.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import begin
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional as F

from prisme_hf import PrismeForCausalLM
from prisme_hf.data.rows import Batch, TokenRows
from prisme_hf.model.attention import AttentionInputs
from prisme_hf.model.format_2 import Format2Editor
from prisme_hf.model.memory import Memory
from prisme_hf.model.settings import MAX_BUDGET, SLOTS
from prisme_hf.model.workspace import norm
from prisme_hf.scoring.loading import load_lm
from prisme_hf.scoring.statistics import paired_bootstrap
from prisme_hf.storage import read_json, write_json
from prisme_hf.study.folder import Run
from prisme_hf.training.editing import EditorObjective
from prisme_hf.training.forcing import memorise, read_features, score_tokens
from prisme_hf.training.loop import TrainingJob, train
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream

ROUTES = ("fixed", "random", "uniform", "learned")
# The controller starts from `uniform`, since one that starts from nothing never finds a chain.
PRIOR = 5.0


def pairs(advantage: Tensor, step: int, routes: Tensor) -> Tensor:
    """One-hot [tokens, 2, slots]: what each token reads and writes, on its own kind of route."""
    tokens = len(routes)
    fixed = torch.tensor([0, 1]).expand(tokens, 2)
    random = torch.rand(tokens, SLOTS).topk(2).indices
    schedules = [F.one_hot(pair, SLOTS).float() for pair in (fixed, random, fixed + step)]

    def choose(logits: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return F.gumbel_softmax(logits, hard=True)
        return F.one_hot(logits.argmax(-1), SLOTS).float()

    logits = advantage + PRIOR * schedules[-1]
    source = choose(logits[:, 0])
    target = choose(logits[:, 1].masked_fill(source > 0.5, -torch.inf))
    every = torch.stack([*schedules, torch.stack([source, target], 1)])
    return every[routes, torch.arange(tokens)]


def think(
    editor: Format2Editor, batch: Batch, hidden: Tensor, memory: Any, routes: Tensor, budget: int
) -> tuple[Tensor, Tensor]:
    """h' at the scored tokens, and the share of each one's pairs that are not `uniform`'s."""
    rows, columns = batch.scored.nonzero().unbind(1)
    start = editor.begin(memory, rows, columns, hidden[rows, columns].float())
    fixed = editor.fixed_terms(start, AttentionInputs.of(memory, rows, columns))
    width = editor.settings.width
    context = start.context
    slots = start.slots
    written = edit = start.total
    is_empty = torch.ones(len(rows), SLOTS, 1)
    strays = torch.zeros(len(rows))
    for step in range(budget):
        seen = (part.detach() for part in (context, slots, written, edit))
        pair = pairs(editor.controller(step, *seen).advantage, step, routes[rows])
        strays += (pair[:, 0, step] * pair[:, 1, step + 1] < 0.5) / budget
        both = pair @ slots
        source = both[:, 0]
        opening = context * (pair @ is_empty)[:, 0]  # a chain starts from the context
        u = context + editor.read_total(source[:, :width] + opening) + editor.step[step]
        u = u + editor.read_slots(both[..., :width].flatten(1))
        found, code, _ = editor._look(norm(u), source[:, width:], fixed)
        edit = torch.cat([opening + found + editor.feed_forward(u + found), code], -1)
        written = source + edit
        slots = slots + pair[:, 1, :, None] * (written[:, None] - slots)
        is_empty = is_empty * (1 - pair[:, 1, :, None])
    return editor.edited(start.hidden, written, start.relevance), strays


class OnEveryRoute(EditorObjective):
    def _edited(
        self, batch: Batch, features: Tensor, memory: Memory, _: Any, budget: int
    ) -> Tensor:
        routes = torch.randperm(len(batch.rows)) % len(ROUTES)
        return think(self.editor, batch, features[..., -1, :], memory, routes, budget)[0]


@torch.no_grad()
def score(model: PrismeForCausalLM, rows: TokenRows) -> dict[str, Any]:
    """At the largest budget. Each route has a digit for each item, as in the panel's results."""
    lm = model.backbone
    correct = np.ones((len(ROUTES), len(rows)), int)
    strays = []
    for group in rows.by_length(4096):
        batch = rows.batch(group)
        features = read_features(lm, batch, model.editor.taps)
        memory = memorise(lm, model.editor, batch, features)
        for number, route in enumerate(ROUTES):
            routes = torch.full((len(group),), number)
            edited, stray = think(
                model.editor, batch, features[..., -1, :], memory, routes, MAX_BUDGET
            )
            _, right = score_tokens(lm, edited, batch.targets[batch.scored])
            correct[number, group[batch.scored.nonzero()[~right, 0].numpy()]] = 0
            strays += stray.tolist() if route == "learned" else []
    digits = {route: "".join(map(str, own)) for route, own in zip(ROUTES, correct, strict=True)}
    return {"correct": digits, "other_pairs": float(np.mean(strays))}


def measure(run: Run) -> dict[str, Any]:
    config = run.config
    lm = load_lm(run.backbone)
    torch.manual_seed(1)
    model = PrismeForCausalLM.from_backbone(lm, **config.editor)
    data = run.inputs.adapter_rows()
    store = StateStore(lm, data.examples, run.states, config.states_cap_gb, model.editor.taps)
    recipe = config.adapter_training
    objective = OnEveryRoute(model, Stream(data, recipe, model.config.training_budgets, 1), [store])
    model.editor.controller.requires_grad_()
    train(objective, recipe, TrainingJob(run.folder / "work/routes", "routes"))
    splits = (f"dev_{regime}" for regime in config.evaluation.regimes)
    return {split: score(model, run.inputs.encode(run.task.split(split))) for split in splits}


def table(path: Path) -> str:
    splits = read_json(path)["splits"]
    correct = {
        route: [np.array(list(split["correct"][route]), int) for split in splits.values()]
        for route in ROUTES
    }
    pooled = {route: np.concatenate(parts) for route, parts in correct.items()}
    rows = [
        [
            route,
            *(f"{100 * part.mean():.1f}" for part in (*correct[route], pooled[route])),
            paired_bootstrap(pooled["learned"], pooled[route]).format(100),
        ]
        for route in ROUTES
    ]
    rows[-1][-1] = ""
    headers = ["route", *(name.removeprefix("dev_") for name in splits), "pooled", "learned's lead"]
    sides = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, "pipe", colalign=sides, disable_numparse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="A run of the suite, with its backbone trained.")
    parser.add_argument("--results", type=Path, default=Path("runs/routes.json"))
    options = parser.parse_args()
    begin()
    write_json(options.results, {"splits": measure(Run.open(options.run))})
    print(table(options.results))


if __name__ == "__main__":
    main()
