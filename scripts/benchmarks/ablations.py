"""What each part of the editor is worth: stage B without it, on the states that a fit has stored.

python scripts/benchmarks/ablations.py runs/panel/* --results results/ablations

Each editor is scored on the last 200 training rows, which it is not given here, and on the
validation rows. The fit's own held-out splits are not read.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import begin
from tabulate import tabulate
from torch import Tensor, nn

from prisme_hf import PrismeForCausalLM, Router
from prisme_hf.data.rows import Batch, TokenRows
from prisme_hf.model.editor import Editor
from prisme_hf.model.ladder import FeedForward
from prisme_hf.scoring.loading import load_lm
from prisme_hf.storage import read_json, write_json
from prisme_hf.study.folder import Run
from prisme_hf.systems.sizing import count_parameters
from prisme_hf.training.editing import EditorObjective
from prisme_hf.training.forcing import memorise
from prisme_hf.training.loop import TrainingJob, train
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows
from prisme_hf.training.validation import validation_scores

STEPS = 400
WITHHELD = 200


def silence(*names: str) -> Callable[[Editor], None]:
    """Hold at zero the weights whose names end in one of these."""

    def apply(editor: Editor) -> None:
        for name, weight in editor.named_parameters():
            if name.endswith(names):
                weight.requires_grad_(False).zero_()

    return apply


def last_layer_only(editor: Editor) -> None:
    editor.reader.feature_scale[:-1] = 0


def plain_mlp(editor: Editor) -> None:
    """As many parameters on the same features, but each token sees only its own."""
    reader = editor.reader
    width = editor.settings.width
    kept = (reader.read_token, reader.read_features, editor.write, editor.controller)
    spare = count_parameters(editor) - sum(map(count_parameters, kept))
    editor.requires_grad_(False)
    for layer in kept[:-1]:
        layer.requires_grad_()
    editor.layers = nn.ModuleList(FeedForward(width, spare // (9 * width)) for _ in range(3))

    def memorise(tokens: Tensor, features: Tensor, real: Tensor, kept: Any = None) -> Any:
        return Inputs(reader.embed(tokens, features, kept)[0].float())

    def think(inputs: Inputs, rows: Tensor, columns: Tensor, hidden: Tensor, *_: Any) -> Any:
        state = inputs.grid[rows, columns]
        for layer in editor.layers:
            state = state + layer(state)
        return hidden + editor.write(nn.functional.layer_norm(state, [width])), None

    editor.memorise, editor.think = memorise, think


class Inputs:
    """The MLP's stand-in for a memory."""

    def __init__(self, grid: Tensor) -> None:
        self.grid = grid

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(change(self.grid))


# What differs in the weights, the editor's settings, and the recipe.
VARIANTS: dict[str, tuple[Callable[[Editor], None] | None, dict[str, Any], dict[str, Any]]] = {
    "the whole editor": (None, {}, {}),
    "a plain MLP": (plain_mlp, {}, {}),
    "the last layer only": (last_layer_only, {}, {}),
    "no echo": (silence("echo.read.weight"), {}, {}),
    "no mixing of neighbours": (silence("neighbours.weight"), {}, {}),
    "no attention in the ladder": (silence("layers.0.mix.weight"), {}, {}),
    "no likeness or copying": (silence("match.weight", "match.bias", "copy_gain"), {}, {}),
    "no slots (`recurrent`)": (None, {"editor": "recurrent"}, {}),
    "no dropout or averaging": (None, {}, {"feature_dropout": 0, "average_steps": 0}),
}


def measure(run: Run, variant: str) -> dict[str, float]:
    change, settings, training = VARIANTS[variant]
    config = run.config
    lm = load_lm(run.backbone, config.backbone.dtype)
    torch.manual_seed(1)
    model = PrismeForCausalLM.from_backbone(lm, **config.editor | settings)
    editor = model.editor
    seen, validation = (
        StateStore(lm, run.inputs.rows(part), run.states, 20, editor.taps)
        for part in ("training", "validation")
    )
    recipe = config.adapter_training.model_copy(
        update={"steps": STEPS, "check_every": 0, "average_steps": STEPS // 4} | training
    )
    stream = Stream(TrainingRows(seen.rows[:-WITHHELD]), recipe, model.config.training_budgets, 1)
    objective = EditorObjective(model, stream, [seen])
    if change:
        with torch.no_grad():
            change(editor)
    with tempfile.TemporaryDirectory() as scratch:
        train(objective, recipe, TrainingJob(Path(scratch), variant))

    def edited(store: StateStore, first: int, batch: Batch) -> Tensor:
        features = store[store.rows.batch(batch.rows.numpy() + first)]
        memory = memorise(lm, editor, batch, features)
        rows, columns = batch.scored.nonzero().unbind(1)
        hidden = features[rows, columns, -1].float()
        return editor.think(memory, rows, columns, hidden, Router(editor, None), 4)[0]

    first = len(seen.rows) - WITHHELD
    parts: list[TokenRows] = [seen.rows[first:], validation.rows]
    readers = [partial(edited, seen, first), partial(edited, validation, 0)]
    scores = torch.tensor([validation_scores(lm, *p) for p in zip(parts, readers, strict=True)])
    sizes = torch.tensor([[len(rows), int(rows.answer_lengths.sum())] for rows in parts])
    exact_match, loss = ((scores * sizes).sum(0) / sizes.sum(0)).tolist()
    return {"exact_match": exact_match, "loss": loss, "items": int(sizes[:, 0].sum())}


def table(folder: Path) -> str:
    tasks = {path.stem: read_json(path)["scores"] for path in sorted(folder.glob("*.json"))}

    def cell(score: dict[str, float] | None) -> str:
        return f"{100 * score['exact_match']:.1f} ({score['loss']:.2f})" if score else ""

    rows = [[name, *(cell(scores.get(name)) for scores in tasks.values())] for name in VARIANTS]
    sides = ["left", *["right"] * len(tasks)]
    return tabulate(rows, ["", *(f"`{name}`" for name in tasks)], "pipe", colalign=sides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=Path, nargs="*")
    parser.add_argument("--results", type=Path, default=Path("runs/ablations"))
    options = parser.parse_args()
    begin()
    for folder in options.fits:
        path = options.results / f"{folder.name}.json"
        scores = read_json(path)["scores"] if path.exists() else {}
        for variant in (name for name in VARIANTS if name not in scores):
            scores[variant] = measure(Run.open(folder), variant)
            write_json(path, {"scores": scores})
    print(table(options.results))


if __name__ == "__main__":
    main()
