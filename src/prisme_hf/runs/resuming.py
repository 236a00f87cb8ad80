"""Whose a folder is. Its config identifies a run, and the same config goes on where it stopped.

A run on a user's task may also grow: by seeds, by systems, or by another way of scoring.
"""

import logging
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..errors import PrismeError
from ..inference.loading import identify
from ..methods.registry import SYSTEMS
from ..migrate import upgrade_fit
from ..storage import exclusive, next_numbered, write_text
from ..tasks.user import UserTask
from .export import copies_of, update_prompting
from .folder import BASE, EARLIER, FIRST_LORA, Run, is_run

logger = logging.getLogger(__name__)

_CLAIM_SECONDS = 60  # for jobs that start side by side
_MAY_CHANGE = ("systems", "lora.*", "task.*")  # the data's hash must stay, wherever it now is
_HELD_TO = ("labels", "spans", "other_answers", "scaling")
# The fields of a saved `Prompting` that each setting decides. The first three change predictions.
_SCORING: dict[str, tuple[str, ...]] = {
    "task.max_new_tokens": ("max_new_tokens",),
    "task.answer_pattern": ("answer_pattern", *_HELD_TO),
    "task.open_answers": _HELD_TO,
}
_READING: dict[str, tuple[str, ...]] = {
    "task.prompt_column": ("prompt_column",),
    "task.prompt_template": ("prompt_template", "prompt_column"),
    "task.answer_column": ("answer_column",),
}


def stored_config(folder: Path) -> StudyConfig | None:
    """Of the run that a folder holds. A folder that holds anything else is refused."""
    upgrade_fit(folder / CONFIG)
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if CONFIG in names:
        return load_config(folder / CONFIG)
    if folder.is_file() or any(not name.startswith(".") for name in names - {BASE, FIRST_LORA}):
        raise PrismeError(f"{folder} already holds other files; choose a new or empty folder")
    return None


def claim(run: Run) -> None:
    """Start the run in an empty folder, or check that the folder holds this very run."""
    if not (stored := stored_config(run.folder)):
        with exclusive(run.folder, _CLAIM_SECONDS):
            if not is_run(run.folder):
                write_text(run.folder / CONFIG, run.config.to_yaml())
                return
        stored = load_config(run.folder / CONFIG)  # another job has just begun it
    before = stored.decisive()
    now = run.config.decisive()
    changed = sorted(key for key in before | now if before.get(key) != now.get(key))
    may_grow = stored.task and run.config.task
    if refused := [key for key in changed if not (may_grow and _may_change(run, stored, key))]:
        key = "name" if "name" in refused else refused[0]
        raise PrismeError(
            f"{run.folder} holds a run with another config ({key} is {before.get(key)!r} "
            f"there, and {now.get(key)!r} here); undo the change, or choose a new folder"
        )
    if isinstance(run.task, UserTask) and run.task.has_changed():
        raise PrismeError(f"{run.folder} holds a run on other data; choose a new folder")
    if changed or (may_grow and stored.states_cap_gb != run.config.states_cap_gb):
        with exclusive(run.folder):
            _set_aside_outdated(run, changed)
            write_text(run.folder / CONFIG, run.config.to_yaml())


def outside_weights(config: StudyConfig) -> dict[str, str]:
    """What a run starts from and does not hold. The backbone's record keeps each one's hash."""
    names = {"backbone": config.backbone.pretrained, "init_from": config.init_from}
    return {role: name for role, name in names.items() if name}


def require_same_weights(run: Run) -> None:
    """The adapter that a finished run started from may since have been deleted."""
    is_finished = all(map(run.training, run.jobs))
    for role, name in outside_weights(run.config).items():
        is_needed = role == "backbone" or not is_finished
        if is_needed and _has_recorded_weights(run, role) is False:
            raise PrismeError(
                f"the weights of the {role} {name} have changed since {run.folder} was begun; "
                "restore them, or choose a new folder"
            )


def _has_recorded_weights(run: Run, role: str) -> bool | None:
    """None if there is nothing to compare."""
    recorded = run.training(run.jobs[0]).get(role)
    name = outside_weights(run.config).get(role)
    return recorded["sha256"] == identify(name)["sha256"] if recorded and name else None


def _may_change(run: Run, stored: StudyConfig, key: str) -> bool:
    if key in ("backbone.pretrained", "init_from"):  # the same weights, wherever they now are
        return bool(_has_recorded_weights(run, key.removesuffix(".pretrained")))
    if key in ("task.chat", "task.separator"):  # these decide the tokens
        return not run.has_data()
    if key == "seeds":  # the first seed's adapter is the one at the top
        return run.config.seeds[0] == stored.seeds[0]
    return _is_among(key, _MAY_CHANGE)


def _set_aside_outdated(run: Run, changed: list[str]) -> None:
    """Move what the changed settings outdate to a new folder under `earlier/`."""
    sections = {key.partition(".")[0] for key in changed}
    patterns = []
    for system in (name for name, spec in SYSTEMS.items() if spec.section in sections):
        patterns += [f"seed-*/{system}", f"work/{system}.seed-*", system]
        patterns += [f"predictions/*/{system}.seed-*"]
    is_rescored = any(key in _SCORING for key in changed)
    patterns = ["predictions", *patterns] if is_rescored else patterns
    earlier = next_numbered(run.folder / EARLIER)
    for path in (path for pattern in patterns for path in sorted(run.folder.glob(pattern))):
        target = earlier / path.relative_to(run.folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    if earlier.exists():
        shutil.copyfile(run.folder / CONFIG, earlier / CONFIG)
        logger.info(f"what the change of {', '.join(changed)} outdates is kept in {earlier}")
    fields = [field for key in changed for field in (_SCORING | _READING).get(key, ())]
    if fields and run.has_data():
        changes = {field: getattr(run.saved_prompting, field) for field in fields}
        for folder in (folder for job in run.jobs for folder in copies_of(run, job)):
            update_prompting(folder, changes)


def _is_among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
