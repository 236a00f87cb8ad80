"""Training one system of a run, as its spec says, and saving it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..allocator import release_unused_models
from ..data.prompting import greedy_config
from ..errors import PrismeError
from ..inference.loading import identify
from ..methods.registry import Job, Setup, Stages
from ..methods.sizing import (
    MATCH_TOLERANCE,
    count_parameters,
    decoder_config,
    decoder_parameters,
    editor_parameters,
)
from ..model import PrismeAdapterConfig
from ..ranks import claimed, on_first_rank
from ..storage import replacing, write_json, write_text
from ..training.checkpoint import CHECKPOINT
from ..training.clock import Cap
from ..training.loop import TrainingContext
from ..training.peak_memory import PeakMemory
from .card import local_card
from .environment import environment
from .folder import TRAINING, Run
from .resuming import outside_weights


def train_system(run: Run, job: Job, until: str, wait_seconds: float = 0) -> None:
    """Train a system up to a stage, unless that is done. It is saved after its last stage."""
    if on_first_rank(run.model(job).exists):
        return
    with claimed(run.work(job), wait_seconds):
        if on_first_rank(run.model(job).exists):
            return
        spec = job.spec
        setup = _setup(run, job, until)
        release_unused_models()  # or an earlier system's model could count in this one's peak
        with PeakMemory() as memory:
            torch.manual_seed(job.seed)
            model = spec.build(setup)
            _require_matched_size(run, job, model)
            stages = spec.train(model, setup)
        if until != spec.stages[-1]:
            return
        peaks = [stage.get("peak_memory_mb", 0) for stage in stages.values()]
        record = {
            **job._asdict(),
            **_sizes(run, model),
            **spec.record(model, stages),
            "peak_memory_mb": max([memory.megabytes, *peaks]),
            "threads": torch.get_num_threads(),
            "stages": stages,
        }
        exported = spec.export(model, setup)

        def save() -> None:
            with replacing(run.model(job)) as scratch:
                _write_system(scratch, run, exported, record | _provenance(run, job))
            for checkpoint in run.work(job).rglob(CHECKPOINT):
                checkpoint.unlink()

        on_first_rank(save)


def _setup(run: Run, job: Job, until: str) -> Setup:
    config = run.config
    is_stage_a = job.spec.stages == ("A",)
    if not (is_stage_a or config.backbone.pretrained or run.model(run.jobs[0]).exists()):
        raise PrismeError(f"{run.folder} has no backbone yet; run `--stage A` first")
    hours = config.caps.stage_a if is_stage_a else config.caps.stages_b_to_d
    sharing = [job] if is_stage_a else [j for j in run.jobs if j.spec.stages != ("A",)]
    cap = Cap(hours, tuple(map(run.work, sharing))) if hours else None
    training = TrainingContext(run.work(job), str(job), cap, config.precision, config.trackers)

    def stages_of(system: str) -> Stages:
        if record := run.training(Job(system, job.seed)):
            return record["stages"]
        raise PrismeError(f"{job} depends on {system}: train that at seed {job.seed} first")

    return Setup(config, job.seed, run.inputs, training, until, run.backbone, run.states, stages_of)


def _sizes(run: Run, model: Any) -> dict[str, int]:
    frozen = decoder_parameters(decoder_config(run.config, len(run.inputs.tokenizer)))
    added = 0 if model is None else count_parameters(model) - frozen
    return {"parameters": frozen + added, "added_parameters": added}


def _require_matched_size(run: Run, job: Job, model: Any) -> None:
    if not (job.spec.is_size_matched and run.task.is_preregistered):
        return
    added = _sizes(run, model)["added_parameters"]
    wanted = editor_parameters(run.config, decoder_config(run.config).get_text_config().hidden_size)
    if abs(added - wanted) > MATCH_TOLERANCE * wanted:
        raise PrismeError(
            f"{job.system} adds {added:,} parameters and the PRISME editor {wanted:,}, which "
            f"is more than {MATCH_TOLERANCE:.0%} apart; change editor.width"
        )


def _provenance(run: Run, job: Job) -> dict[str, Any]:
    """What the system was trained on and with, for the report and its card."""
    config = run.config
    pretrained = config.backbone.pretrained
    provenance = {"base_model": pretrained, "data_sha256": run.task.digest(), **environment()}
    if job == run.jobs[0]:
        provenance |= {role: identify(name) for role, name in outside_weights(config).items()}
    if pretrained and Path(pretrained).is_dir():
        with suppress(ValueError):  # on Windows, no relative path leads to another drive
            provenance["base_model_from_run"] = os.path.relpath(pretrained, run.folder.resolve())
    if credit := run.task.credit():
        uses_text = config.backbone_training.text_rows or config.adapter_training.text_rows
        corpus = config.corpus if uses_text else None
        source = corpus and corpus.model_dump(include={"source", "licence"})
        provenance["data"] = credit | {"corpus": source}
    return provenance


def _write_system(folder: Path, run: Run, model: Any, record: dict[str, Any]) -> None:
    """`model` is None for a system with no weights of its own."""
    prompting = run.saved_prompting
    if model is not None:
        stops = list(prompting.stop_token_ids)
        model.generation_config = greedy_config(stops)  # as it is scored, whatever its base says
        is_ours = isinstance(getattr(model, "active_peft_config", None), PrismeAdapterConfig)
        if is_ours:
            model.active_peft_config.stop_token_ids = stops
        # Otherwise PEFT asks the Hub whether the embeddings were resized, and warns if offline.
        model.save_pretrained(folder, **({"save_embedding_layers": False} if is_ours else {}))
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank form
        if is_ours:
            write_text(folder / "README.md", local_card(prompting))
            model.generation_config.save_pretrained(folder)
    run.inputs.tokenizer.save_pretrained(folder)
    prompting.save(folder)
    write_json(folder / TRAINING, record)
