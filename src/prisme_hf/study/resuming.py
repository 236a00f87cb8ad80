"""Whose a folder is. Its config identifies a run, and the same config goes on where it stopped.

A run on a user's task may also grow: by seeds, by systems, or by another way of scoring.
"""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..errors import PrismeError
from ..migrate import upgrade_fit
from ..scoring.loading import identify
from ..storage import exclusive, write_text
from ..systems.registry import SYSTEMS
from ..tasks.user import UserTask
from .folder import BASE, Run, is_run

_CLAIM_SECONDS = 60  # for jobs that start side by side
_PLACES = ("task.data", "task.eval_data.*")  # the data's hash stands for these
_MAY_CHANGE = ("systems", "lora.*", "task.*")


def stored_config(folder: Path) -> StudyConfig | None:
    """Of the run that a folder holds. A folder that holds anything else is refused."""
    upgrade_fit(folder / CONFIG)
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if CONFIG in names:
        return load_config(folder / CONFIG)
    if folder.is_file() or any(not name.startswith(".") for name in names - {BASE}):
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
    if changed:
        with exclusive(run.folder):
            _discard_outdated(run, changed)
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


def _discard_outdated(run: Run, changed: list[str]) -> None:
    sections = {key.partition(".")[0] for key in changed if not _is_among(key, _PLACES)}
    for system in (name for name, spec in SYSTEMS.items() if spec.section in sections):
        for pattern in (f"seed-*/{system}", f"work/{system}.seed-*"):
            for folder in run.folder.glob(pattern):
                shutil.rmtree(folder)
        for path in run.folder.glob(f"predictions/*/{system}.seed-*"):
            path.unlink()
    if "task" in sections and run.has_data():
        prompting = run.saved_prompting
        shutil.rmtree(run.folder / "predictions", ignore_errors=True)
        for model in run.folder.glob("seed-*/*/"):
            prompting.save(model)


def _is_among(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
