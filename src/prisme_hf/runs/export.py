"""The copies of its adapter that a fit leaves: one to share, and one at the top of its folder.

The top one lets the fit's folder be loaded by name. That folder also holds the user's rows, so
only `adapter/` is for sharing.
"""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ..data import prompting
from ..methods.registry import SUBJECT, Job
from ..storage import move_into, write_text
from .folder import ADAPTER, EARLIER, SCORES, TRAINING, Run

logger = logging.getLogger(__name__)

_CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_RECORDS = {TRAINING, SCORES}
_IGNORED = """\
# These hold your rows, or name your files. To share the adapter, take the folder adapter/.
/config.yaml
/data/
/earlier/
/first-lora/
/predictions/
/predictions.jsonl
/report.html
/results.json
/tables.*
/work/
"""


def export(run: Run, scored: list[Job]) -> None:
    """Copy the first seed's adapter, and gather the `scored` jobs' predictions in one file.

    A copy that exists gets new records and is otherwise left alone: its user may have changed it.
    """
    seed = run.config.seeds[0]
    adapter = run.model(Job(SUBJECT, seed))
    names = _names_in(adapter)
    # The copy for sharing starts as the top one, which an older fit may have calibrated.
    for source, folder in ((adapter, run.folder), (run.folder, run.folder / ADAPTER)):
        _copy(source, folder, _missing(names, folder))
        if has_same_weights(adapter, folder):
            _copy(adapter, folder, names & _RECORDS)
        else:
            logger.info(
                f"the adapter in {folder} has been calibrated since its fit, and stays "
                f"as it is; these scores are those of {adapter}"
            )
    if "lora" in run.config.systems:
        lora = run.model(Job("lora", seed))
        names = _names_in(lora)
        _copy(lora, run.folder / "lora", _missing(names, run.folder / "lora") | (names & _RECORDS))
    if not (run.folder / ".gitignore").exists():
        write_text(run.folder / ".gitignore", _IGNORED)
    paths = [run.predictions(split, job) for split in run.task.split_names() for job in scored]
    write_text(run.folder / "predictions.jsonl", "".join(path.read_text() for path in paths))


def copies_of(run: Run, job: Job) -> list[Path]:
    """The folders of a trained job: its own, and those that `export` has copied it to."""
    exported = {SUBJECT: [run.folder, run.folder / ADAPTER], "lora": [run.folder / "lora"]}
    copies = exported.get(job.system, []) if job.seed == run.config.seeds[0] else []
    return [folder for folder in (run.model(job), *copies) if (folder / prompting.FILE).exists()]


def saved_scaling(folder: Path) -> tuple[float, float] | None:
    return prompting.Prompting.load(folder / prompting.FILE).scaling


def update_prompting(folder: Path, changes: Mapping[str, Any]) -> None:
    replace(prompting.Prompting.load(folder / prompting.FILE), **changes).save(folder)


def has_same_weights(adapter: Path, other: Path) -> bool:
    if not (other / _WEIGHTS).exists():
        return False
    ours, theirs = (load_file(folder / _WEIGHTS) for folder in (adapter, other))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("[!.]*") if path.name != EARLIER}


def _missing(names: set[str], folder: Path) -> set[str]:
    return {name for name in names if not (folder / name).exists()}


def _copy(source: Path, folder: Path, names: set[str]) -> None:
    with move_into(folder, last=_CONFIG) as scratch:
        scratch.mkdir()
        for name in names:
            copy = shutil.copytree if (source / name).is_dir() else shutil.copyfile
            copy(source / name, scratch / name)
