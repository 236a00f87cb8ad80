"""`on_lora`: a tuned LoRA learns the task first, and the editor then learns on top of it.

The LoRA has a run of its own inside the fit's folder, with the same rows in each part. So the
editor is validated and scored on rows that the LoRA was not trained on.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.study import StudyConfig
from ..errors import PrismeError
from ..methods.baselines import TunedLora
from ..methods.registry import Job
from ..ranks import claimed, on_first_rank
from ..runs.folder import FIRST_LORA, Run, is_run
from ..runs.resuming import claim, stored_config
from ..runs.run import run_stages
from ..tasks.user import UserTask
from .checks import check

logger = logging.getLogger(__name__)


def needs_first_lora(given: Mapping[str, Any], out: Path) -> bool:
    """Whether this call trains one, or must check its model against the one that is trained."""
    is_begun = is_run(out / FIRST_LORA)
    if is_run(out):
        if given["on_lora"] and not is_begun:
            raise PrismeError(f"{out} holds a fit that is not on a LoRA; choose a new folder")
        return is_begun and given["model"] is not None
    is_needed = bool(given["on_lora"]) or is_begun
    if is_needed and (given["init_from"] or given["max_minutes"]):
        raise PrismeError("--on-lora goes with neither --init-from nor --max-minutes")
    return is_needed


def settings_so_far(out: Path) -> StudyConfig | None:
    """Those of a fit that was stopped while its LoRA learned."""
    if not (config := stored_config(out / FIRST_LORA)):
        return None
    systems = tuple(name for name in config.systems if name != TunedLora.name)
    return config.model_copy(update={"systems": systems})


def train_first_lora(folder: Path, config: StudyConfig, task: UserTask) -> Path:
    """Returns its adapter's folder. It is not scored, since the fit scores it as `frozen`."""
    check(task, config)
    systems = tuple(dict.fromkeys([*config.systems, TunedLora.name]))
    run = Run(folder, config.model_copy(update={"systems": systems}), task)
    job = Job(TunedLora.name, config.seeds[0])
    on_first_rank(lambda: claim(run))
    logger.info(
        "A LoRA learns first. The frozen model in the scores will be the one with it merged."
    )
    with claimed(folder):
        run_stages(run, ("data", "A", "B"), [job.seed], [job.system])
    return run.model(job)
