"""Training one system of a run."""

from dataclasses import asdict
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from ..errors import PrismeError
from ..evaluation.operations import Operations
from ..evaluation.system import load_lm
from ..model.conversion import to_adapter
from ..model.settings import STUDY_BUDGETS
from ..ranks import claimed, in_lockstep, on_first_rank
from ..storage import replacing
from ..training.clock import Cap
from ..training.language import LanguageObjective, matched_lora
from ..training.loop import CHECKPOINT, Workplace, train
from ..training.recipe import Recipe
from ..training.sharding import load_sharded
from ..training.stages import STAGES, Course, run_stages
from ..training.stream import Stream
from .config import EDITORS, UNSEEDED
from .folder import Job, Run
from .inputs import Inputs
from .memory import PeakMemory
from .saving import write_system
from .systems import (
    count_parameters,
    decoder_config,
    decoder_parameters,
    editor_parameters,
    new_editor,
    require_matched,
)

TYPICAL_CONTEXT = 40  # tokens of a suite prompt, for operation counts
Trained = tuple[Any, dict[str, Any]]  # what to save, and its record


def train_system(inputs: Inputs, job: Job, until: str = "D", wait_seconds: float = 0) -> None:
    """Train and save a system, unless that is done. An editor is saved after stage D."""
    run = inputs.run
    if on_first_rank(run.model(job).exists):
        return
    with claimed(run.work(job), wait_seconds):
        if on_first_rank(run.model(job).exists):
            return
        with PeakMemory() as memory:
            if job.system in UNSEEDED:
                model, record = _train_decoder(inputs, job)
            elif job.system in EDITORS:
                model, record = _train_editor(inputs, job, until)
            else:
                model, record = _train_on(inputs, job)
        if job.system in EDITORS and until != "D":
            return
        record |= {"system": job.system, "seed": job.seed, "peak_memory_mb": memory.megabytes}
        record |= {"data": _credit(run), "base_model": run.config.backbone.pretrained}

        def save() -> None:
            with replacing(run.model(job)) as scratch:
                write_system(scratch, model, inputs.tokenizer, inputs.prompting, record)
            for checkpoint in run.work(job).rglob(CHECKPOINT):
                checkpoint.unlink()

        on_first_rank(save)


def _train_decoder(inputs: Inputs, job: Job) -> Trained:
    config = inputs.config
    shape = decoder_config(config, job.system, len(inputs.tokenizer))
    parameters = decoder_parameters(shape)
    added = parameters - decoder_parameters(decoder_config(config, "frozen", len(inputs.tokenizer)))
    record = {"parameters": parameters, "added_parameters": added, "stages": {}}
    if config.backbone.pretrained:
        return None, record
    if in_lockstep():
        raise PrismeError("FSDP shards frozen backbones only; run stage A with another config")
    if job.system == "matched":
        require_matched(job.system, added, editor_parameters(config, shape.hidden_size))
    torch.manual_seed(job.seed)
    lm = AutoModelForCausalLM.from_config(shape)
    stream = Stream(inputs.backbone_material(), config.backbone_training, STUDY_BUDGETS, job.seed)
    stage = train(
        LanguageObjective(lm, stream), stream.recipe, _workplace(inputs.run, job).part("A")
    )
    return lm, record | {"stages": {"A": stage}}


def _train_editor(inputs: Inputs, job: Job, until: str) -> Trained:
    run, config = inputs.run, inputs.config
    backbone = _backbone(run, load_sharded if in_lockstep() else load_lm)
    model = new_editor(config, backbone, job.system, job.seed)
    added = count_parameters(model.editor)
    require_matched(job.system, added, editor_parameters(config, backbone.config.hidden_size))
    course = Course(
        inputs.adapter_material(),
        inputs.controller_material(),
        *inputs.calibration,
        config.adapter_training,
        config.controller_training,
        run.states,
        config.states_cap_gb,
    )
    record = {
        "parameters": count_parameters(model),
        "added_parameters": added,
        "operations": asdict(Operations.of(model, TYPICAL_CONTEXT)),
        "stages": run_stages(model, course, job.seed, _workplace(run, job), until),
    }
    if in_lockstep():  # saving reads the backbone's weights, to sign the adapter
        whole = new_editor(
            config, _backbone(run, AutoModelForCausalLM.from_pretrained), job.system, job.seed
        )
        whole.config.update(model.config.editor_settings())
        whole.editor.load_state_dict(model.editor.state_dict())
        model = whole
    return to_adapter(model) if config.backbone.pretrained else model, record


def _train_on(inputs: Inputs, job: Job) -> Trained:
    """LoRA, or the whole backbone, on the adapters' stream."""
    run, config = inputs.run, inputs.config
    lm = _backbone(run, load_lm)
    frozen, recipe, saved = count_parameters(lm), config.adapter_training, lm
    if job.system != "continued":
        torch.manual_seed(job.seed)
        wanted = editor_parameters(config, lm.config.hidden_size)
        saved, recipe = matched_lora(lm, wanted), _lora_recipe(run, job)
        require_matched(job.system, count_parameters(lm) - frozen, wanted)
    budgets = config.editor_settings().training_budgets  # they shape the shared curriculum
    stream = Stream(inputs.adapter_material(), recipe, budgets, job.seed)
    record = {
        "parameters": count_parameters(lm),
        "added_parameters": count_parameters(lm) - frozen,
        "stages": {
            "B": train(LanguageObjective(lm, stream), recipe, _workplace(run, job).part("B"))
        },
    }
    if saved is not lm and not config.backbone.pretrained:
        saved = saved.merge_and_unload()  # so that it loads without the run's backbone
    return saved, record


def _lora_recipe(run: Run, job: Job) -> Recipe:
    recipe = run.config.adapter_training.model_copy(
        update=run.config.lora.model_dump(exclude_none=True)
    )
    if job.system == "lora":
        return recipe
    editor, lora = (run.training(Job(system, job.seed)) for system in ("prisme", "lora"))
    if not (editor and lora):
        raise PrismeError(
            f"lora-time is paced by prisme and lora: train those of seed {job.seed} first"
        )
    allowed, pace = (
        sum(stage["seconds"] for stage in editor["stages"].values()),
        lora["stages"]["B"],
    )
    return recipe.model_copy(
        update={"steps": max(1, round(allowed * pace["steps"] / pace["seconds"]))}
    )


def _backbone(run: Run, load: Any) -> Any:
    job = Job("frozen", run.config.backbone.seed)
    if not run.model(job).exists() and not run.config.backbone.pretrained:
        raise PrismeError(f"{run.folder} has no backbone yet; run `--stage A` first")
    return load(run.weights(job))


def _workplace(run: Run, job: Job) -> Workplace:
    config, caps = run.config, run.config.caps
    if job.system in UNSEEDED:
        hours, folders = caps.stage_a, [run.work(job) / "A"]
    else:
        hours, folders = (
            caps.stages_b_to_d,
            [run.work(j) / stage for j in run.jobs for stage in STAGES],
        )
    cap = Cap(hours, tuple(folders)) if hours else None
    label = "backbone" if job.system == "frozen" else str(job)
    return Workplace(run.work(job), label, cap, config.precision, config.trackers)


def _credit(run: Run) -> dict[str, Any]:
    """What the system was trained on, for its card."""
    config = run.config
    uses_text = config.backbone_training.text_rows or config.adapter_training.text_rows
    corpus = (
        config.corpus.model_dump(include={"source", "licence"})
        if config.corpus and uses_text
        else None
    )
    return {"suite_families": list(config.data.families), "corpus": corpus}
