"""What each part of the editor is worth, on the states that a fit has stored.

python scripts/benchmarks/ablations.py runs/panel/* --results results/ablations

Scores are teacher-forced on the fit's first split, at budget 8, for each of its seeds. Parts learn
apart, so one can be taken out of a fitted editor, and the rest weighed again. The other variants
are fitted anew, with the fit's own settings.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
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
from prisme_hf.methods.registry import Job
from prisme_hf.model.marks import Marks
from prisme_hf.runs.folder import Run
from prisme_hf.runs.run import run_stages, start_run
from prisme_hf.runs.score import open_system
from prisme_hf.storage import read_json, write_json
from prisme_hf.training.states import DEFAULT_CAP_GB, StateStore
from prisme_hf.training.teacher_forcing import encode_tokens, score_tokens
from prisme_hf.training.weighing import weigh

WHOLE = "the whole editor"
NO_LINKS = "no links between mentions"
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


def reset_without_links(marks: Marks, reset: Callable[..., None] = Marks.reset_parameters) -> None:
    """What a token sends to its other mentions starts at zero, and gets no gradient."""
    reset(marks)
    torch.nn.init.zeros_(marks.send.weight).register_hook(torch.zeros_like)


FITTED_ANEW = {
    NO_LINKS: mock.patch.object(Marks, "reset_parameters", reset_without_links),
    NO_STATES: mock.patch("prisme_hf.training.stores.StateStore", Embeddings),
}
VARIANTS = (*TAKEN_OUT, *FITTED_ANEW)


def measure(run: Run, job: Job, variant: str, states: Path) -> str:
    """A digit for each item."""
    lm = load_lm(run.backbone, run.config.backbone.dtype).requires_grad_(False)
    if variant in FITTED_ANEW:
        with tempfile.TemporaryDirectory() as scratch, FITTED_ANEW[variant]:
            anew = start_run(Path(scratch), run.config)
            run_stages(anew, ("data", "A", "D"), [job.seed], [job.system])
            model = open_system(anew, job, lm).model
    else:
        model = open_system(run, job, lm).model

    def store(rows: TokenRows) -> StateStore:
        kind = Embeddings if variant == NO_STATES else StateStore
        return kind(lm, rows, states, DEFAULT_CAP_GB, model.editor.taps)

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
        column = {"seeds": str(len(scores[WHOLE])), WHOLE: f"{100 * scores[WHOLE].mean():.1f}"}
        for name in VARIANTS[1:]:
            is_run = name in scores
            column[name] = (
                crossed_interval(scores[name], scores[WHOLE]).format(100) if is_run else "not run"
            )
        anew = min(len(scores.get(name, ())) for name in (NO_LINKS, NO_STATES))
        columns[f"`{path.stem}`"] = column | {"seeds of the last two": str(anew)}
    return markdown(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", type=Path, nargs="*")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds-anew", type=int, help="The first so many; by default all.")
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
            jobs = [job for job in run.jobs if job.system == "prisme"]
            for job in jobs if variant in TAKEN_OUT else jobs[: options.seeds_anew]:
                if str(job.seed) not in seeds:
                    seeds[str(job.seed)] = measure(
                        run, job, variant, options.states_dir or run.states
                    )
                    write_json(path, {"scores": scores})
    print(table(options.results))


if __name__ == "__main__":
    main()
