"""What a fit's folder has beyond a run's: a request that identifies it, and the adapter on top.

Unlike a run, a fit may be called again with other seeds, rivals, or ways of scoring.
"""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..data import prompting
from ..errors import PrismeError
from ..migrate import FORMAT_1_RECIPE, implied_editor
from ..model.settings import FORMAT, SETTING_NAMES
from ..scoring.loading import identify
from ..storage import move_into, read_json, write_json, write_text
from ..systems.prisme import STORED_ADAPTER
from ..systems.registry import BACKBONE, SUBJECT, SYSTEMS, Job
from ..tasks.user import UserTask
from ..terminal import say
from .data import build_data
from .fit_base import BASE
from .fit_defaults import TRAINING_BUDGETS
from .folder import Run, require_ours
from .probing import scored_jobs

REQUEST = "fit.json"
_FORMAT_1_LORA_EPOCHS = 3
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def request(config: StudyConfig, data_digest: str) -> dict[str, Any]:
    """All that decides the first seed's adapter."""
    training = config.adapter_training.model_dump() | config.editor | {"seed": config.seeds[0]}
    backbone = config.backbone
    return {
        "model": backbone.pretrained,
        "dtype": backbone.dtype,
        "data": data_digest,
        "separator": config.task and config.task.separator,
        "init_from": config.init_from and identify(config.init_from)["sha256"],
        "training": training,
    }


def begun(out: Path) -> dict[str, Any]:
    """The training settings of the fit that `out` holds, if it holds one."""
    return read_json(out / REQUEST)["training"] if (out / REQUEST).is_file() else {}


def separator(out: Path, if_new: str | None) -> str | None:
    """The setting with which the fit in `out` began. Before there were separators, it was none."""
    return read_json(out / REQUEST).get("separator", "") if (out / REQUEST).is_file() else if_new


def editor_defaults(out: Path) -> dict[str, Any]:
    """A fit that was begun with an earlier editor keeps it."""
    if (before := begun(out)) and before.get("prisme_format") != FORMAT:
        return implied_editor(before) | {k: before[k] for k in SETTING_NAMES if k in before}
    return {"prisme_format": FORMAT, "training_budgets": TRAINING_BUDGETS}


def adopt(out: Path, config: StudyConfig, asked: dict[str, Any], rows: int) -> StudyConfig:
    """The config under which `out` goes on. A folder that holds another fit is refused."""
    require_ours(out, REQUEST, but=BASE)
    if not (out / REQUEST).exists():
        return config
    stored = read_json(out / REQUEST)
    stored.setdefault("separator", "")
    stored["training"] = FORMAT_1_RECIPE | implied_editor(stored["training"]) | stored["training"]
    # The caller does not choose these, so a fit keeps those that it began with.
    kept = {key: stored["training"][key] for key in FORMAT_1_RECIPE}
    asked = asked | {"training": asked["training"] | kept}
    recorded = (Run.of(out, config).training(Job(BACKBONE, 0)) or {}).get("backbone")
    if recorded and recorded["sha256"] == identify(asked["model"])["sha256"]:
        stored["model"] = asked["model"]  # the same weights, wherever they now are
    if changed := [key for key in asked if asked[key] != stored.get(key)]:
        raise PrismeError(
            f"{out} holds a fit with other {changed[0]} settings; choose a new folder"
        )
    recipe = config.adapter_training.model_copy(update=kept)
    lora = config.lora
    if not recipe.check_every:  # begun by format 1, which limited LoRA instead of stopping it
        steps = math.ceil(_FORMAT_1_LORA_EPOCHS * rows / recipe.batch_size)
        lora = lora.model_copy(update={"steps": min(recipe.steps, steps)})
    if (out / CONFIG).exists() and "lora" not in config.systems:
        lora = load_config(out).lora  # an earlier call's LoRA stays as it is
    return config.model_copy(update={"adapter_training": recipe, "lora": lora})


def prepare(run: Run, asked: dict[str, Any]) -> None:
    """Make the folder a run of this config, less whatever the config has outdated."""
    out = run.folder
    assert isinstance(run.task, UserTask)
    if not (out / REQUEST).exists():
        write_json(out / REQUEST, asked)
    before = load_config(out) if (out / CONFIG).exists() else None
    if before is None:
        _move_format_1_work(run)
    elif before.lora != run.config.lora:
        _discard_lora(run)
    if before and (before.task != run.config.task or run.task.has_changed()):
        shutil.rmtree(out / "predictions", ignore_errors=True)
        run.task.build()
        build_data(run)
        for path in out.glob("seed-*/*/"):
            run.saved_prompting.save(path)
    write_text(out / CONFIG, run.config.to_yaml())


def export(run: Run) -> None:
    """Copy the first seed's adapter to the top, and gather all predictions in one file."""
    seed = run.config.seeds[0]
    adapter = run.model(Job(SUBJECT, seed))
    if not all((run.folder / name).exists() for name in (_ADAPTER_WEIGHTS, _ADAPTER_CONFIG)):
        _copy(adapter, run.folder)
    elif _has_same_weights(adapter, run.folder):
        _copy(
            adapter, run.folder, but=(_ADAPTER_WEIGHTS, _ADAPTER_CONFIG)
        )  # a user may edit its dial
    else:
        say(
            f"the adapter in {run.folder} has been calibrated since its fit, and stays "
            f"as it is; these scores are those of {adapter}"
        )
        write_text(run.folder / prompting.FILE, (adapter / prompting.FILE).read_text())
    if "lora" in run.config.systems:
        _copy(run.model(Job("lora", seed)), run.folder / "lora")
    paths = [
        run.predictions(split, job) for split in run.task.split_names() for job in scored_jobs(run)
    ]
    write_text(run.folder / "predictions.jsonl", "".join(path.read_text() for path in paths))


def _has_same_weights(adapter: Path, other: Path) -> bool:
    ours, theirs = (load_file(folder / _ADAPTER_WEIGHTS) for folder in (adapter, other))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def _copy(adapter: Path, folder: Path, but: tuple[str, ...] = ()) -> None:
    with move_into(folder, last=_ADAPTER_CONFIG) as scratch:
        shutil.copytree(adapter, scratch, ignore=shutil.ignore_patterns(".*", *but))


def _discard_lora(run: Run) -> None:
    for system in (name for name in SYSTEMS if SYSTEMS[name].section == "lora"):
        for pattern in (f"seed-*/{system}", f"work/{system}.seed-*"):
            for folder in run.folder.glob(pattern):
                shutil.rmtree(folder)
        for path in run.folder.glob(f"predictions/*/{system}.seed-*"):
            path.unlink()


def _move_format_1_work(run: Run) -> None:
    """Format 1 had one seed, and kept its checkpoints under work/ and its adapter on top."""
    seed = run.config.seeds[0]
    moves = {stage: run.work(Job(SUBJECT, seed)) / stage for stage in "BCD"}
    moves[f"lora-{run.config.lora.learning_rate:g}"] = run.work(Job("lora", seed)) / "B"
    for name, target in moves.items():
        if (source := run.folder / "work" / name).exists():
            target.parent.mkdir(exist_ok=True)
            source.rename(target)
    for name in (
        (_ADAPTER_WEIGHTS, _ADAPTER_CONFIG) if (run.folder / _ADAPTER_CONFIG).exists() else ()
    ):
        (folder := run.work(Job(SUBJECT, seed)) / STORED_ADAPTER).mkdir(parents=True, exist_ok=True)
        shutil.copy(run.folder / name, folder)
