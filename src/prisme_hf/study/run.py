"""`prisme run`: the stages in order. Whatever is finished is passed over."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import unknown
from ..protocol.seal import Protocol
from ..ranks import on_first_rank, require_world_size, world
from ..storage import exclusive, write_json
from ..terminal import say
from ..training.stages import STAGES as EDITOR_STAGES
from .bench import bench_run
from .config import EDITORS, UNSEEDED, StudyConfig
from .folder import WAIT_SECONDS, Run
from .inputs import Inputs, build_data
from .report import Report, build_report
from .score import score_system
from .train import train_system

STAGES = ("data", "A", *EDITOR_STAGES, "eval", "bench", "report")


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
) -> Report | None:
    """Run some or all stages, seeds and systems. Returns the report, if one was built."""
    stages = _chosen("stage", stages, STAGES)
    is_whole = not (seeds or systems)
    seeds, systems = (
        _chosen("seed", seeds, config.seeds),
        _chosen("system", systems, config.systems),
    )
    protocol = protocol or Protocol()
    if test:
        protocol.require_unsealed("test data")
    require_world_size(world_size)
    run = on_first_rank(lambda: Run.claim(folder, config))
    say(f"{config.name} in {folder}: {world().num_processes} process(es) on {world().device.type}")
    if "data" in stages:
        on_first_rank(lambda: build_data(run))
    jobs = [
        job
        for job in run.jobs
        if job.system in systems and (job.seed in seeds or job.system in UNSEEDED)
    ]
    inputs, until = Inputs(run), max(set(stages) & set(EDITOR_STAGES), default=None)
    if "A" in stages and "frozen" not in systems:
        train_system(inputs, run.jobs[0], wait_seconds=WAIT_SECONDS)  # all the others build on it
    for job in jobs:
        if job.system in UNSEEDED:
            if "A" in stages:
                # Jobs for different seeds all need it: the first trains it, and the rest wait.
                train_system(inputs, job, wait_seconds=0 if is_whole else WAIT_SECONDS)
        elif until and (job.system in EDITORS or "B" in stages):
            train_system(inputs, job, until)
        if "eval" in stages:
            score_system(inputs, job, protocol if test else None)
    if "bench" in stages and config.evaluation.latency_items:
        on_first_rank(lambda: _measure_latency(inputs))
    return on_first_rank(lambda: build_report(run, protocol)) if "report" in stages else None


def _measure_latency(inputs: Inputs) -> None:
    run = inputs.run
    with exclusive(run.folder / "work" / "bench", WAIT_SECONDS):
        if run.latency.exists():
            return
        if all(run.model(job).exists() for job in run.jobs):  # so no job of this run is training
            write_json(run.latency, bench_run(inputs, run.config.evaluation.latency_items))
        else:
            say("latency is measured once every system is trained")


def _chosen(what: str, chosen: Sequence[Any], valid: Sequence[Any]) -> Sequence[Any]:
    for name in chosen:
        if name not in valid:
            raise unknown(what, name, valid)
    return chosen or valid
