"""Calibrating the probabilities of a user's task, on its validation rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ..data.examples import Example
from ..evaluation.generation import predict_together
from ..inference.confidence import fit_scaling
from ..inference.decoding import IDENTITY, Scaling
from ..inference.system import System
from ..methods.registry import Job
from ..ranks import on_first_rank
from .export import copies_of, saved_scaling, update_prompting
from .folder import Run

_MOST_ROWS = 500
_MOST_TOKENS = 16_000  # that the rows' answers may take


def with_confidence(run: Run, systems: Mapping[Job, System]) -> dict[Job, System]:
    """Each trained system that lacks a scaling gets one, which is saved beside its weights."""
    if not run.config.task or run.config.task.version == 1:
        return dict(systems)
    trained = [job for job in systems if run.weights(job) != run.backbone]
    scalings = on_first_rank(lambda: {job: saved_scaling(run.model(job)) for job in trained})
    if lacking := [job for job in trained if not scalings[job]]:
        found = scalings_for([systems[job] for job in lacking], run.inputs.examples["validation"])
        scalings |= zip(lacking, found, strict=True)
        for job in lacking:
            on_first_rank(partial(_save, run, job, scalings[job]))
    return {job: _scaled(system, scalings.get(job)) for job, system in systems.items()}


def scalings_for(systems: Sequence[System], examples: Sequence[Example]) -> list[Scaling | None]:
    """Of systems that share a backbone, each at its default dial. Plain text gives none."""
    count = min(_MOST_ROWS, max(1, _MOST_TOKENS // systems[0].prompting.max_new_tokens))
    if not (asked := [e for e in examples if e.prompt and e.answer.strip()][:count]):
        return [None] * len(systems)
    answerers = [(_scaled(system, IDENTITY), system.dial()) for system in systems]
    scalings: list[Scaling | None] = []
    for predictions in predict_together(answerers, asked, "calibrating probabilities"):
        finished = [p for p in predictions if p.probability is not None]
        probabilities = [p.probability or 0 for p in finished]
        scalings.append(fit_scaling(probabilities, [p.correct for p in finished]))
    return scalings


def _scaled(system: System, scaling: Scaling | None) -> System:
    return replace(system, prompting=replace(system.prompting, scaling=scaling))


def _save(run: Run, job: Job, scaling: Scaling | None) -> None:
    for folder in copies_of(run, job):
        if not saved_scaling(folder):
            update_prompting(folder, {"scaling": scaling})
