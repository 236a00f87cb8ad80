"""Scoring a run's systems: the task's splits, the corpus, unrelated requests and the oracles.

Where the answers form a closed set, a linear probe is scored beside them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from transformers import PreTrainedModel

from ..allocator import release_free_memory, release_unused_models
from ..data.examples import Example, canonical
from ..data.rows import TokenRows
from ..errors import PrismeError
from ..evaluation.generation import cross_entropy, predict_together
from ..evaluation.oracles import consult_oracle
from ..evaluation.prediction import Prediction
from ..evaluation.unrelated import answer_unrelated
from ..inference.loading import load_lm, load_model
from ..inference.system import NO_DIAL, System
from ..methods.registry import BACKBONE, SUBJECT, Job
from ..protocol.seal import Protocol
from ..ranks import on_first_rank
from ..storage import write_json
from ..tasks.task import Part
from ..training.probe import MAX_ROWS, PROBE, Labelled, mean_states, probe_states
from ..training.states import StateStore
from .confidence import with_confidence
from .folder import Run
from .lock import protocol_for, remember
from .predictions import store_metrics, store_predictions

_MOST_UNRELATED = 48
_STEPS_PER_UNRELATED = 3  # so that a trial of a few steps does not spend its time on them
_PROBE_JOB = Job(PROBE, 0)  # nothing in it is random


def open_system(
    run: Run, job: Job, backbone: PreTrainedModel | None = None, always_merges: bool = False
) -> System:
    """A trained job. Given the frozen `backbone`, it shares that if it can."""
    if not run.model(job).exists():
        raise PrismeError(f"{job} is not trained yet; run its training stages first")
    if not run.is_loadable(job):
        raise PrismeError(
            f"{run.model(job)} holds a record and no model; delete it to train {job} again"
        )
    if backbone is None or run.weights(job) != run.backbone:
        backbone = load_model(run.weights(job), run.config.backbone.dtype, backbone, always_merges)
    return System(backbone, run.inputs.tokenizer, run.inputs.prompting)


def score_systems(run: Run, jobs: Sequence[Job], protocol: Protocol | None = None) -> None:
    """One job, or several that read the frozen backbone's states, in one pass over each split.

    Given a protocol, on the test splits. Whatever is already scored is passed over.
    """
    if not jobs:
        return
    part = "test" if protocol else "val"
    splits = run.task.split_names(test=bool(protocol))
    paths = {job: run.scores(job, test=bool(protocol)) for job in jobs}
    pending = on_first_rank(
        lambda: {
            name: [job for job in jobs if not paths[job][name].exists()] for name in paths[jobs[0]]
        }
    )
    unasked = on_first_rank(lambda: [job for job in jobs if _lacks_unrelated(run, job)])
    groups = [*pending.values(), unasked]
    if wanted := [job for job in jobs if any(job in group for group in groups)]:
        release_unused_models()
        is_shared = jobs[0].spec.reads_frozen_states
        backbone = load_lm(run.backbone, run.config.backbone.dtype) if is_shared else None
        systems = with_confidence(run, {job: open_system(run, job, backbone) for job in wanted})
        # Each system's reads of test data are logged apart, with its own hashes.
        gates = {
            job: protocol and protocol_for(protocol, run, system, str(job), job)
            for job, system in systems.items()
        }
        if protocol:
            on_first_rank(partial(remember, run, protocol))
        for split in splits:
            if pending[split]:
                examples = [read_split_once(run, split, gates[job]) for job in pending[split]][-1]
                _score_split(run, {job: systems[job] for job in pending[split]}, split, examples)
        for job in pending[part] if run.has_text else ():
            _score_text(run, job, systems[job], part, gates[job])
        if unasked:
            _ask_unrelated(run, {job: systems[job] for job in unasked})
    for job, split in product(jobs, splits):
        on_first_rank(partial(store_metrics, run, job, split))


def read_split_once(run: Run, split: str, protocol: Protocol | None) -> list[Example]:
    """On the first rank alone, so that a read of test data is logged once."""
    return on_first_rank(lambda: run.task.split(split, protocol))


def _score_split(
    run: Run, systems: Mapping[Job, System], split: str, examples: Sequence[Example]
) -> None:
    settings = run.config.evaluation
    first = next(iter(systems))
    dials = {job: job.spec.dials(run.config) for job in systems}
    answerers = [(systems[job], dial) for job in systems for dial in dials[job]]
    asked = first.spec.as_asked(examples, run.inputs)
    label = f"{first if len(systems) == 1 else f'{len(systems)} systems'} on {split}"
    by_answerer = iter(predict_together(answerers, asked, label))
    for job, system in systems.items():
        predictions = {dial: next(by_answerer) for dial in dials[job]}
        if job.spec.has_oracles and split.endswith("_iid"):
            for steps, count in ((1, settings.oracle1_items), (2, settings.oracle2_items)):
                predictions |= consult_oracle(system, examples[:count], steps) if count else {}
        on_first_rank(partial(store_predictions, run, job, split, examples, predictions))


def _lacks_unrelated(run: Run, job: Job) -> bool:
    """They are asked on a user's task, of the backbone and of all that has weights of its own."""
    if not (run.config.task and run.config.data.writes_text) or run.unrelated(job).exists():
        return False
    return run.is_loadable(job) and (job.system == BACKBONE or run.weights(job) != run.backbone)


def _ask_unrelated(run: Run, systems: Mapping[Job, System]) -> None:
    """Editors keep the backbone's answers from their own batch, which has the same rounding."""
    release_free_memory()
    count = min(_MOST_UNRELATED, 1 + run.config.adapter_training.steps // _STEPS_PER_UNRELATED)
    first = next(iter(systems.values()))
    bare = replace(first, model=first.backbone)
    backbones, *answers = answer_unrelated([bare, *systems.values()], count)
    for (job, system), own in zip(systems.items(), answers, strict=True):
        stored = {"answers": own} | ({"backbone": backbones} if system.thinks else {})
        on_first_rank(partial(write_json, run.unrelated(job), stored))


def _score_text(run: Run, job: Job, system: System, part: str, protocol: Protocol | None) -> None:
    dials = job.spec.dials(run.config)
    losses = cross_entropy(system, run.inputs.held_out_text(part, protocol), dials)
    rows = [job._asdict() | dial._asdict() | {"part": part} | losses[dial] for dial in dials]
    on_first_rank(lambda: write_json(run.language(part, job), {"rows": rows}))


def score_probe(run: Run) -> None:
    """Whatever is already scored is passed over."""
    if not run.inputs.prompting.labels:
        return
    splits = run.task.split_names()
    if not on_first_rank(
        lambda: all(run.predictions(split, _PROBE_JOB).exists() for split in splits)
    ):
        _fit_and_ask_probe(run, splits)
    for split in splits:
        on_first_rank(partial(store_metrics, run, _PROBE_JOB, split))


def scored_jobs(run: Run) -> list[Job]:
    """The run's own jobs, and the probe if it has one."""
    return [*run.jobs, _PROBE_JOB] if run.inputs.prompting.labels else run.jobs


def _fit_and_ask_probe(run: Run, splits: Sequence[str]) -> None:
    inputs = run.inputs
    release_unused_models()
    lm = load_lm(run.backbone, run.config.backbone.dtype)
    labels = [canonical(label) for label in inputs.prompting.labels]
    number_of = {label: number for number, label in enumerate(labels)}

    def states(rows: TokenRows, cap_gb: float) -> StateStore:
        return StateStore(lm, rows, run.states, cap_gb, run.config.editor["taps"])

    def labelled(part: Part, count: int | None = None) -> Labelled:
        """From the editor's stored states. A validation row may have an answer of its own."""
        examples = inputs.examples[part][:count][:MAX_ROWS]
        numbers = [number_of.get(canonical(example.answer), -1) for example in examples]
        return Labelled(states(inputs.rows(part)[:count], run.config.states_cap_gb), numbers)

    # Of many stories the editor reads a sample's states, and the probe is given the same.
    stages = run.training(Job(SUBJECT, run.config.seeds[0])).get("stages", {})
    training = labelled("training", stages.get("states", {}).get("rows"))
    probe, turn, *_ = probe_states(training, labelled("validation"), len(labels))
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
            partial(store_predictions, run, _PROBE_JOB, split, examples, {NO_DIAL: predictions})
        )
