"""What each part of the editor is worth, on the states that a fit has stored.

python scripts/benchmarks/ablations.py runs/panel/* --results results/ablations

Scores are teacher-forced on the fit's first split, at budget 8, for each of its seeds. Parts learn
apart, so one can be taken out of a fitted editor, and the rest weighed again. The other variants
are fitted anew, with the fit's own settings.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from harness import begin
from panel_table import digits_as_flags, flags_as_digits, markdown
from torch import Tensor

from prisme_hf import PrismeForCausalLM, Router
from prisme_hf.data.rows import TokenBatch, TokenRows
from prisme_hf.evaluation.statistics import crossed_interval
from prisme_hf.inference.loading import load_lm
from prisme_hf.methods.registry import SUBJECT, Job
from prisme_hf.model.marks import Marks
from prisme_hf.runs.folder import Run
from prisme_hf.runs.run import run_stages, start_run
from prisme_hf.runs.score import open_system
from prisme_hf.storage import read_json, write_json
from prisme_hf.training import stage_b
from prisme_hf.training.states import DEFAULT_CAP_GB, StateStore
from prisme_hf.training.teacher_forcing import encode_tokens, score_tokens
from prisme_hf.training.weighing import weigh

WHOLE = "the whole editor"
NO_STATES = "embeddings in place of states"


def without_marks(editor: Any) -> None:
    width = len(editor.reader.token_mean)
    editor.marked = lambda total, *_: total.new_zeros(len(total), width)


def without_glance(editor: Any) -> None:
    for weight in (editor.glance.write.weight, *editor.glance.take.parameters()):
        weight.data.zero_()


def without_probe(editor: Any) -> None:
    width = len(editor.reader.token_mean)
    editor.probed = lambda _, start: start.hidden.new_zeros(len(start), width)


TAKEN_OUT: dict[str, Callable[[Any], None] | None] = {
    WHOLE: None,
    "no marks": without_marks,
    "no glance": without_glance,
    "no probe": without_probe,
}


class Embeddings(StateStore):
    """Every tap, h among them, is the token's input embedding. Nothing is stored."""

    def __init__(self, lm: Any, rows: TokenRows, folder: Path, _cap_gb: float, taps: int) -> None:
        super().__init__(lm, rows, folder, 0, taps)

    def __getitem__(self, batch: TokenBatch) -> Tensor:
        embedded = self.lm.get_input_embeddings()(batch.input_ids).detach()
        return embedded[:, :, None].repeat(1, 1, self.shape[0], 1)


def without_links() -> AbstractContextManager[Any]:
    """What a token sends to its other mentions starts at zero, and gets no gradient."""
    reset = Marks.reset_parameters

    def reset_and_cut(marks: Marks) -> None:
        reset(marks)
        torch.nn.init.zeros_(marks.send.weight).register_hook(torch.zeros_like)

    return mock.patch.object(Marks, "reset_parameters", reset_and_cut)


@contextmanager
def with_states_for_the_marks() -> Iterator[None]:
    """Those of every row, and kept whatever validation says. Buried batches still have none."""
    prepare = stage_b._prepare_for_new_texts

    def prepare_and_keep(*arguments: Any) -> None:
        with mock.patch.object(Marks, "ignore_states"):
            prepare(*arguments)

    with (
        mock.patch("prisme_hf.methods.prisme.first_states", stage_b.all_states),
        mock.patch.object(stage_b, "_prepare_for_new_texts", prepare_and_keep),
    ):
        yield


class Refit(NamedTuple):
    """How a variant's training differs from the fit's."""

    patch: Callable[[], AbstractContextManager[Any]] = nullcontext
    recipe: Mapping[str, Any] = {}


FITTED_ANEW = {
    "no links between mentions": Refit(without_links),
    "no drills": Refit(recipe={"drill_steps": 0}),
    "no asides": Refit(recipe={"rewords": False}),
    NO_STATES: Refit(partial(mock.patch, "prisme_hf.training.stores.StateStore", Embeddings)),
    "states for the marks too": Refit(with_states_for_the_marks),
}
VARIANTS = (*TAKEN_OUT, *FITTED_ANEW)


def model_of(run: Run, job: Job, variant: str) -> PrismeForCausalLM:
    lm = load_lm(run.backbone, run.config.backbone.dtype).requires_grad_(False)
    if not (refit := FITTED_ANEW.get(variant)):
        return open_system(run, job, lm).model
    recipe = run.config.adapter_training.model_copy(update=refit.recipe)
    with tempfile.TemporaryDirectory() as scratch, refit.patch():
        anew = start_run(Path(scratch), run.config.model_copy(update={"adapter_training": recipe}))
        run_stages(anew, ("data", "A", "D"), [job.seed], [job.system])
        return open_system(anew, job, lm).model


def measure(run: Run, job: Job, variant: str, states: Path) -> str:
    """A digit for each item."""
    model = model_of(run, job, variant)

    def store(rows: TokenRows) -> StateStore:
        kind = Embeddings if variant == NO_STATES else StateStore
        return kind(model.backbone, rows, states, DEFAULT_CAP_GB, model.editor.taps)

    if take_out := TAKEN_OUT.get(variant):
        take_out(model.editor)
        weigh(model, store(run.inputs.rows("validation")))
    scored = run.inputs.encode(run.task.split(run.task.split_names()[0]))
    return flags_as_digits(right_rows(model, store(scored)))


@torch.no_grad()
def right_rows(model: PrismeForCausalLM, store: StateStore) -> Tensor:
    editor = model.editor
    is_right = torch.ones(len(store.rows), dtype=torch.bool)
    for group in store.rows.by_length(1024):
        batch = store.rows.batch(group)
        features = store[batch]
        memory = encode_tokens(model.backbone, editor, batch, features)
        rows, columns = batch.scored.nonzero().unbind(1)
        hidden = features[rows, columns, -1].float()
        edited, _ = editor.think(memory, rows, columns, hidden, Router(editor, None), 8)
        _, right = score_tokens(model.backbone, edited, batch.targets[batch.scored])
        is_right[batch.rows[rows[~right]]] = False
    return is_right


def table(folder: Path) -> str:
    columns = {}
    for path in sorted(folder.glob("*.json")):
        scores = {
            name: np.stack([digits_as_flags(digits) for digits in seeds.values()])
            for name, seeds in read_json(path)["scores"].items()
        }
        column = {WHOLE: f"{100 * scores[WHOLE].mean():.1f}"}
        for name in VARIANTS[1:]:
            is_run = name in scores
            column[name] = (
                crossed_interval(scores[name], scores[WHOLE]).format(100) if is_run else "not run"
            )
        columns[f"`{path.stem}`"] = column
    return markdown(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=Path, nargs="*")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--states-dir", type=Path, help="If the fits were given one.")
    parser.add_argument("--results", type=Path, default=Path("runs/ablations"))
    options = parser.parse_args()
    begin()
    for folder in options.fits:
        run = Run.open(folder)
        path = options.results / f"{folder.name}.json"
        scores = read_json(path)["scores"] if path.exists() else {}
        for variant in options.only:
            seeds = scores.setdefault(variant, {})
            for job in run.jobs:
                if job.system == SUBJECT and str(job.seed) not in seeds:
                    seeds[str(job.seed)] = measure(
                        run, job, variant, options.states_dir or run.states
                    )
                    write_json(path, {"scores": scores})
    print(table(options.results))


if __name__ == "__main__":
    main()
