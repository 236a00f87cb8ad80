"""A fit from start to end: a study of a user's model and data, in a folder of its own."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from ..config.study import StudyConfig
from ..errors import PrismeError
from ..inference.loading import base_of, resolve_name
from ..methods.registry import SUBJECT, check_systems
from ..migrate import filled, has_gate, require_same_tokens
from ..model.settings import FIRST_WITH_MARKS
from ..ranks import claimed, on_first_rank
from ..runs.folder import FIRST_LORA, Run
from ..runs.report import grouping
from ..runs.resuming import claim, stored_config
from ..runs.run import run_stages
from ..schema import validated
from ..storage import read_json_if_any, write_json
from ..tasks.metrics import Scorer
from ..tasks.sources import source_name
from ..tasks.user import UserTask
from ..timetable import Timetable, following
from .backbone import Base, find_base
from .checks import check, describe
from .defaults import FEWEST_STEPS, default_sections, steps_for
from .estimate import Estimator
from .first_lora import needs_first_lora, settings_so_far, train_first_lora
from .result import FitResult, conclude
from .settings import chosen_settings, named_splits

logger = logging.getLogger(__name__)

_KEPT = "work/options.json"  # what a later call keeps, though it decides no result
_FEWEST_TO_ESTIMATE = 25  # steps; a shorter trial is over before an estimate would help
_STATES_SHARE = 0.25  # of a time limit, at most, for the backbone to read stories


def run_fit(given: Mapping[str, Any], keys: Mapping[str, Any]) -> FitResult:
    """`given` has all of `fit`'s arguments, and `keys` those that the config takes as they are."""
    deadline = _deadline(given["max_minutes"])
    out = Path(given["out"])
    stored = on_first_rank(lambda: stored_config(out) or settings_so_far(out))
    if stored and not stored.task:
        raise PrismeError(f"{out} holds a run on the suite; choose a new folder")
    start = resolve_name(given["init_from"]) if given["init_from"] else None
    keys = {**keys, "init_from": start, "task.data": source_name(given["data"])}
    model = given["model"]
    if model is None and not (start or stored):
        raise PrismeError("name a model with --model, or an adapter to go on with --init-from")
    if getattr(model, "dtype", None) == torch.bfloat16:
        keys["backbone.dtype"] = keys["backbone.dtype"] or "bfloat16"
    chosen = chosen_settings(keys, given, stored)
    model = base_of(start) if model is None and start else model
    first = out / FIRST_LORA if on_first_rank(lambda: needs_first_lora(given, out)) else None
    base = None if model is None else find_base(model, given["tokenizer"], first or out)
    if base:
        name = str(base.folder) if isinstance(base, Base) else source_name(base)
        chosen["backbone"]["pretrained"] = name
    splits = named_splits(given["eval_data"], stored)
    chosen["task"]["eval_data"] = {name: source_name(source) for name, source in splits.items()}

    config = _configured(chosen)
    check_systems(config)  # settings are refused before any data is read
    assert config.task
    sources = (given["data"], splits)
    task = UserTask(out / "data/task", config.task, config.data, Scorer(given["metrics"]), sources)
    config = _configured(chosen, task)
    kept = _kept_options(given, out)
    if kept.get("group_by"):
        grouping(task, kept["group_by"])  # to refuse an unknown column before any training
    if isinstance(base, Base):
        on_first_rank(base.store)
    if first:
        assert config.task
        same_rows = UserTask(first / "data/task", config.task, config.data, task.scorer, sources)
        merged = find_base(train_first_lora(first, config, same_rows).resolve(), None, out)
        assert isinstance(merged, Base)
        on_first_rank(merged.store)
        chosen["backbone"]["pretrained"] = str(merged.folder)
        config = _configured(chosen, task)
    config, timetable = _planned(chosen, config, task, out, deadline)

    run = Run(out, config, task, Path(kept["states_dir"]) if kept.get("states_dir") else None)
    on_first_rank(lambda: claim(run))
    with claimed(out), following(timetable) if timetable else nullcontext():
        on_first_rank(lambda: write_json(out / _KEPT, kept))
        run_stages(run)
        return on_first_rank(lambda: conclude(run, kept.get("group_by")))


def _deadline(minutes: Any) -> float | None:
    if minutes is None:
        return None
    if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise PrismeError(f"max_minutes must be a number above 0, not {minutes!r}")
    return time.monotonic() + 60 * minutes


def _kept_options(given: Mapping[str, Any], out: Path) -> dict[str, Any]:
    states_dir = given["states_dir"] and str(Path(given["states_dir"]).resolve())
    now = {"states_dir": states_dir, "group_by": given["group_by"]}
    return read_json_if_any(out / _KEPT) | {name: v for name, v in now.items() if v is not None}


def _configured(chosen: dict[str, Any], task: UserTask | None = None) -> StudyConfig:
    """With defaults for all that is not `chosen`, which suit the `task` once there is one."""
    recipe = chosen["adapter_training"]
    batch_size = recipe["batch_size"]
    training = task.examples["training"] if task else []
    steps = recipe.get("steps") or steps_for(len(training), batch_size) if task else FEWEST_STEPS
    defaults = default_sections(steps, batch_size, has_gate(chosen["editor"]), training)
    config = validated(StudyConfig, filled(chosen, defaults))
    if task:
        task.use = config.data
    return config


def _planned(
    chosen: dict[str, Any], config: StudyConfig, task: UserTask, out: Path, deadline: float | None
) -> tuple[StudyConfig, Timetable | None]:
    """Check the data and the model, say what the fit will cost, and shorten it to end in time."""
    checked = check(task, config)
    require_same_tokens(out, [part.digest() for part in checked.rows.values()])
    run = Run(out, config, task)
    seeds = sum(job.system == SUBJECT and not run.model(job).exists() for job in run.jobs)
    is_long = deadline or config.adapter_training.steps >= _FEWEST_TO_ESTIMATE
    has_marks = config.editor["prisme_format"] >= FIRST_WITH_MARKS
    if not on_first_rank(lambda: seeds and is_long and has_marks):
        describe(task, config, checked)
        return config, None

    estimator = Estimator(checked, task, config, on_first_rank(lambda: seeds))
    left = on_first_rank(lambda: deadline and deadline - time.monotonic())
    if left is not None and "steps" not in chosen["adapter_training"]:  # which a stored fit has
        tokens = max(1, int(_STATES_SHARE * left / estimator.pace.token))
        steps = config.adapter_training.steps
        while True:
            shortened = {"adapter_training": {"steps": steps, "state_tokens": tokens}}
            config = _configured(filled(shortened, chosen), task)
            steps = int(0.8 * steps)
            if estimator.seconds(config) <= left or steps < _FEWEST_TO_ESTIMATE:
                break
    describe(task, config, checked)
    logger.info(estimator.in_words(config, left))
    return config, Timetable(estimator.phases(config), deadline)
