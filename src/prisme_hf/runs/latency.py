"""The latencies on which a study's verdicts rest. Each seed is timed: its routers are its own."""

import logging
from itertools import cycle, islice
from typing import Any

import torch
from transformers import PreTrainedModel

from ..evaluation.latency import Contender, time_decoding
from ..inference.loading import load_model
from ..methods.registry import BACKBONE, Job
from ..ranks import WAIT_SECONDS
from ..storage import exclusive, write_json
from .environment import environment
from .folder import Run
from .score import open_system

logger = logging.getLogger(__name__)


def measure_latency(run: Run, is_quiet: bool = False) -> None:
    """Unless the machine `is_quiet` by the caller's word, any missing job may be training now."""
    with exclusive(run.folder / "work" / "bench", WAIT_SECONDS):
        if not (is_quiet or all(run.model(job).exists() for job in run.jobs)):
            logger.info("latency is measured once every system is trained")
            return
        prompting = run.inputs.prompting
        for number, seed in enumerate(run.config.seeds):
            if run.latency(seed).exists():
                continue
            if not all(
                run.is_loadable(job) or _is_pretrained(run, job) for job in _timed(run, seed)
            ):
                logger.warning(
                    f"seed {seed} is not timed, since this folder lacks some of its models"
                )
                continue
            prompts = prompts_of(run, run.config.evaluation.latency_items, number)
            ending = (prompting.max_new_tokens, prompting.stop_token_ids)
            rows = time_decoding(contenders_of(run, seed), prompts, *ending)
            write_json(run.latency(seed), described(rows))


def contenders_of(run: Run, seed: int) -> list[Contender]:
    """The backbone first. A LoRA is merged, so that it pays no latency that it need not."""
    models = {job: _model_of(run, job) for job in _timed(run, seed)}
    return [
        Contender(job.system, dial, "stock", model)
        for job, model in models.items()
        for dial in job.spec.dials(run.config)
    ]


def _model_of(run: Run, job: Job) -> PreTrainedModel:
    if _is_pretrained(run, job):
        return load_model(run.backbone, run.config.backbone.dtype, always_merges=True)
    return open_system(run, job, always_merges=True).model


def _is_pretrained(run: Run, job: Job) -> bool:
    """Such a backbone can be timed from its record alone, though the lock could not hash it."""
    return job.system == BACKBONE and bool(run.config.backbone.pretrained and run.training(job))


def _timed(run: Run, seed: int) -> list[Job]:
    """The seed's, less any missing one for which the backbone's timing can stand."""
    jobs = [job for job in run.jobs if job.seed == seed or not job.spec.is_seeded]
    return [job for job in jobs if run.is_loadable(job) or not job.spec.decodes_as_backbone]


def prompts_of(run: Run, count: int, turn: int = 0) -> list[list[int]]:
    """Each turn has other prompts, for as long as they last."""
    examples = run.task.timed_examples()
    count = min(count, len(examples))
    prompts = [e.prompt for e in islice(cycle(examples), turn * count, (turn + 1) * count)]
    return run.inputs.prompting.encode_prompts(run.inputs.tokenizer, prompts)


def described(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"rows": rows, "threads": torch.get_num_threads(), **environment()}
