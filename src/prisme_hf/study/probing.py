"""Scoring the linear probe into a run, wherever the answers form a closed set."""

from collections.abc import Sequence
from functools import partial

from ..data.rows import TokenRows
from ..ranks import on_first_rank
from ..scoring.loading import load_lm
from ..scoring.prediction import Prediction
from ..scoring.system import NO_DIAL
from ..systems.registry import Job
from ..tasks.task import Part
from ..training.probe import MAX_ROWS, PROBE, Labelled, mean_states, probe_states
from ..training.states import StateStore
from .folder import Run
from .predictions import store_metrics, store_predictions

_JOB = Job(PROBE, 0)  # nothing in it is random


def score_probe(run: Run) -> None:
    """Whatever is already scored is passed over."""
    if not run.inputs.prompting.labels:
        return
    splits = run.task.split_names()
    if not on_first_rank(lambda: all(run.predictions(split, _JOB).exists() for split in splits)):
        _fit_and_answer(run, splits)
    for split in splits:
        on_first_rank(partial(store_metrics, run, _JOB, split))


def scored_jobs(run: Run) -> list[Job]:
    """The run's own jobs, and the probe if it has one."""
    return [*run.jobs, _JOB] if run.inputs.prompting.labels else run.jobs


def _fit_and_answer(run: Run, splits: Sequence[str]) -> None:
    inputs = run.inputs
    lm = load_lm(run.backbone, run.config.backbone.dtype)
    labels = [label.strip() for label in inputs.prompting.labels]
    number_of = {label: number for number, label in enumerate(labels)}

    def states(rows: TokenRows, cap_gb: float) -> StateStore:
        return StateStore(lm, rows, run.states, cap_gb, run.config.editor["taps"])

    def labelled(part: Part) -> Labelled:
        """From the editor's stored states. A validation row may have an answer of its own."""
        numbers = [number_of.get(e.answer.strip(), -1) for e in inputs.examples[part][:MAX_ROWS]]
        return Labelled(states(inputs.rows(part), run.config.states_cap_gb), numbers)

    probe, turn = probe_states(labelled("training"), labelled("validation"), len(labels))
    for split in splits:
        examples = run.task.split(split)
        means = mean_states(states(inputs.encode(examples), cap_gb=0), turn)  # read only once
        chances, numbers = probe(means).softmax(-1).max(-1)
        predictions = []
        for example, number, chance in zip(
            examples, numbers.tolist(), chances.tolist(), strict=True
        ):
            label = labels[number]
            right = inputs.prompting.reference(example, label)
            predictions.append(
                Prediction(example.id, label, label, right, None, probability=chance)
            )
        on_first_rank(
            partial(store_predictions, run, _JOB, split, examples, {NO_DIAL: predictions})
        )
