"""Scoring one system of a run: the regimes, the corpus and the oracles."""

from ..data.examples import Example
from ..data.suite.generate import Item
from ..errors import PrismeError
from ..evaluation.generation import predict
from ..evaluation.language import cross_entropy
from ..evaluation.oracles import consult_oracle
from ..evaluation.system import NO_DIAL, Dial, System, load_system
from ..protocol.seal import Protocol
from ..ranks import claimed, on_first_rank
from ..storage import write_json
from .config import EDITORS, StudyConfig
from .folder import WAIT_SECONDS, Job
from .inputs import Inputs
from .lock import config_hash, scored_hashes
from .predictions import store_predictions


def dials_of(config: StudyConfig, system: str) -> list[Dial]:
    spec = config.evaluation
    if system not in EDITORS:
        return [NO_DIAL]
    # The other editors have no pairs to choose, so one schedule and the controller cover them.
    schedules = spec.schedules if system == "prisme" else spec.schedules[:1]
    adaptive = [router for router in spec.adaptive if system == "prisme" or router == "value"]
    fixed = [Dial(router, budget) for router in schedules for budget in spec.budgets if budget]
    return [
        Dial(schedules[0], 0),
        *fixed,
        *(Dial(router, max(spec.budgets)) for router in adaptive),
    ]


def study_items(inputs: Inputs, split: str, protocol: Protocol | None) -> list[Item]:
    """The items of a split on which every system of the run is compared."""
    spec = inputs.config.evaluation
    count = spec.selection_items if split == "calibration" else spec.items
    return on_first_rank(lambda: inputs.items(split, protocol)[:count])


def open_system(inputs: Inputs, job: Job) -> System:
    if not inputs.run.model(job).exists():
        raise PrismeError(f"{job} is not trained yet; run its training stages first")
    return System(load_system(inputs.run.weights(job)).model, inputs.tokenizer, inputs.prompting)


def score_system(inputs: Inputs, job: Job, protocol: Protocol | None = None) -> None:
    """On the development splits; or, given a protocol, on the test splits. Scored once each."""
    run, spec = inputs.run, inputs.config.evaluation
    splits = [f"{'test' if protocol else 'dev'}_{regime}" for regime in spec.regimes]
    splits += ["calibration"] if spec.selection_items else []
    part = "test" if protocol else "val"
    with claimed(run.work(job) / "eval", WAIT_SECONDS):
        splits = on_first_rank(lambda: [s for s in splits if not run.predictions(s, job).exists()])
        wants_text = inputs.config.corpus and not on_first_rank(run.language(part, job).exists)
        if not (splits or wants_text):
            return
        system, dials = open_system(inputs, job), dials_of(inputs.config, job.system)
        if protocol:
            scored = {"system": str(job), **scored_hashes(system)}
            protocol = protocol.reading_for(scored, config_hash(inputs.config))
        for split in splits:
            _score_split(inputs, job, system, split, study_items(inputs, split, protocol))
        if wants_text:
            losses = cross_entropy(system, inputs.held_out_text(part, protocol), dials)
            rows = [
                job._asdict() | dial._asdict() | {"part": part} | losses[dial] for dial in dials
            ]
            on_first_rank(lambda: write_json(run.language(part, job), {"rows": rows}))


def _score_split(inputs: Inputs, job: Job, system: System, split: str, items: list[Item]) -> None:
    spec, examples = inputs.config.evaluation, [Example.from_item(item) for item in items]
    predictions = predict(
        system, examples, dials_of(inputs.config, job.system), f"{job} on {split}"
    )
    if job.system == "prisme" and split.endswith("_iid"):
        for steps, count in ((1, spec.oracle1_items), (2, spec.oracle2_items)):
            predictions |= consult_oracle(system, examples[:count], steps) if count else {}
    on_first_rank(lambda: store_predictions(inputs.run, job, split, items, predictions))
