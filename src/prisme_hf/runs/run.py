"""`prisme run`: the stages in order. Whatever is finished is passed over."""

import logging
from collections.abc import Sequence
from pathlib import Path

from .. import timetable
from ..config.study import StudyConfig
from ..data.corpus import build_corpus
from ..data.generated_negatives import write_ordinary_text
from ..data.tokenizer import train_tokenizer
from ..inference.loading import load_lm, load_tokenizer, read_lm, resolve_name
from ..methods.registry import BACKBONE, check_systems
from ..migrate import editor_meant
from ..protocol.seal import Protocol
from ..ranks import WAIT_SECONDS, on_first_rank, require_world_size, world
from ..report.build import Report
from ..schema import require_choices
from ..storage import exclusive, replacing
from ..tasks.metrics import Scorer
from ..tasks.user import LATEST_VERSION
from .folder import Run
from .latency import measure_latency
from .report import write_report
from .resuming import claim, require_same_weights, stored_config
from .score import score_probe, score_systems
from .train import train_system

logger = logging.getLogger(__name__)

STAGES = ("data", "A", "B", "C", "D", "eval", "bench", "report")


def run_study(
    config: StudyConfig,
    folder: Path,
    protocol: Protocol | None = None,
    *,
    stages: Sequence[str] = (),
    seeds: Sequence[int] = (),
    systems: Sequence[str] = (),
    test: bool = False,
    world_size: int | None = None,
    scorer: Scorer | None = None,
) -> Report | None:
    """Run some or all stages, seeds and systems. Returns the report, if one was built."""
    check_systems(config)
    require_choices("stage", list(dict.fromkeys(stages)), STAGES)
    require_choices("seed", list(dict.fromkeys(seeds)), config.seeds)
    require_choices("system", list(dict.fromkeys(systems)), config.systems)
    protocol = protocol or Protocol()
    if test:
        protocol.require_unsealed("test data")
    require_world_size(world_size)
    run = start_run(folder, config, scorer)
    logger.info(
        f"{config.name} in {folder}: {world().num_processes} process(es) on {world().device.type}"
    )
    stages = stages or STAGES
    run_stages(run, stages, seeds, systems, protocol if test else None)
    return on_first_rank(lambda: write_report(run, protocol)) if "report" in stages else None


def start_run(folder: Path, config: StudyConfig, scorer: Scorer | None = None) -> Run:
    if stored := on_first_rank(lambda: stored_config(folder)):
        config = config.model_copy(update={"editor": editor_meant(config.editor, stored.editor)})
    if config.task:
        version = stored.task.version if stored and stored.task else LATEST_VERSION
        task = config.task.model_copy(update={"version": version})
        config = config.model_copy(update={"task": task})
    run = Run.of(folder, config, scorer)
    on_first_rank(lambda: claim(run))
    return run


def run_stages(
    run: Run,
    stages: Sequence[str] = STAGES,
    seeds: Sequence[int] = (),
    systems: Sequence[str] = (),
    test_protocol: Protocol | None = None,
) -> None:
    """All that comes before the report. With no seeds or systems named, for every one."""
    if "data" in stages:
        on_first_rank(lambda: build_data(run))
    if set(stages) - {"data", "report"}:
        on_first_rank(lambda: require_same_weights(run))
    jobs = [job for job in run.jobs if job.system in systems or not systems]
    jobs = [job for job in jobs if job.seed in seeds or not (seeds and job.spec.is_seeded)]
    if "A" in stages and systems and BACKBONE not in systems:
        train_system(run, run.jobs[0], "A", WAIT_SECONDS)  # all the others build on it
    for job in jobs:
        if wanted := [stage for stage in job.spec.stages if stage in stages]:
            # Jobs for different seeds share an unseeded system: one trains it, and the rest wait.
            waits = bool(seeds or systems) and not job.spec.is_seeded
            train_system(run, job, wanted[-1], WAIT_SECONDS if waits else 0)
        if "eval" in stages and not job.spec.reads_frozen_states:
            score_systems(run, [job], test_protocol)
    if "eval" in stages:
        timetable.begin("scoring")
        score_systems(run, [job for job in jobs if job.spec.reads_frozen_states], test_protocol)
        if not (test_protocol or seeds or systems):
            score_probe(run)
    if "bench" in stages and run.config.evaluation.latency_items:
        on_first_rank(lambda: measure_latency(run, is_quiet=list(stages) == ["bench"]))


def build_data(run: Run) -> None:
    """All that needs a network: the task, the corpus, the tokenizer and a pretrained backbone."""
    config = run.config
    pretrained = config.backbone.pretrained
    vocab_size = config.backbone.vocab_size
    with exclusive(run.folder / "data", WAIT_SECONDS):
        if run.has_data():
            return
        if pretrained:  # into the Hub's cache, where offline nodes find it
            read_lm(resolve_name(pretrained))
        if not run.task.is_built():
            run.task.build()
        texts = [] if pretrained else run.task.tokenizer_texts()
        if config.data.writes_text:
            timetable.begin("ordinary text")
            lm = load_lm(run.backbone, config.backbone.dtype)
            words = load_tokenizer(run.backbone)
            write_ordinary_text(run.written, lm, words, run.task.prompting(words))
        if config.corpus:
            build_corpus(run.corpus, config.corpus, pretrained or vocab_size, texts)
            return
        tokenizer = load_tokenizer(pretrained) if pretrained else train_tokenizer(texts, vocab_size)
        with replacing(run.tokenizer) as scratch:
            tokenizer.save_pretrained(scratch)
