"""The latencies on which a study's verdicts rest, from its first seed."""

from typing import Any

import torch

from ..ranks import WAIT_SECONDS
from ..scoring.latency import Contender, time_decoding
from ..storage import exclusive, write_json
from ..systems.registry import Job
from ..terminal import say
from .environment import environment
from .folder import Run
from .score import open_system


def measure_latency(run: Run, is_quiet: bool = False) -> None:
    """Unless the machine `is_quiet` by the caller's word, any missing job may be training now."""
    with exclusive(run.folder / "work" / "bench", WAIT_SECONDS):
        if run.latency.exists():
            return
        if not all(run.model(job).exists() for job in (_timed(run) if is_quiet else run.jobs)):
            say("latency is measured once every system is trained")
            return
        prompting = run.inputs.prompting
        prompts = prompts_of(run, run.config.evaluation.latency_items)
        rows = time_decoding(
            contenders_of(run), prompts, prompting.max_new_tokens, prompting.stop_token_ids
        )
        write_json(run.latency, described(rows))


def contenders_of(run: Run) -> list[Contender]:
    """The backbone first. A LoRA is merged, so that it pays no latency that it need not."""
    models = {job: open_system(run, job, always_merges=True).model for job in _timed(run)}
    return [
        Contender(job.system, dial, "stock", model)
        for job, model in models.items()
        for dial in job.spec.dials(run.config)
    ]


def _timed(run: Run) -> list[Job]:
    """The first seed's, less any missing one for which the backbone's timing can stand."""
    firsts = [job for job in run.jobs if job.seed == run.config.seeds[0] or not job.spec.is_seeded]
    return [job for job in firsts if run.is_loadable(job) or not job.spec.decodes_as_backbone]


def prompts_of(run: Run, count: int) -> list[list[int]]:
    prompts = [example.prompt for example in run.task.timed_examples()[:count]]
    return run.inputs.prompting.encode_prompts(run.inputs.tokenizer, prompts)


def described(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"rows": rows, "threads": torch.get_num_threads(), **environment()}
