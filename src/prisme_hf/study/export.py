"""What a fit leaves at the top of its folder: an adapter that loads by the folder's name."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from ..data import prompting
from ..storage import move_into, write_text
from ..systems.registry import SUBJECT, Job
from ..terminal import say
from .folder import Run
from .score import scored_jobs

_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def export(run: Run) -> None:
    """Copy the first seed's adapter to the top, and gather all predictions in one file."""
    seed = run.config.seeds[0]
    adapter = run.model(Job(SUBJECT, seed))
    if not all((run.folder / name).exists() for name in (_ADAPTER_WEIGHTS, _ADAPTER_CONFIG)):
        _copy(adapter, run.folder)
    elif _has_same_weights(adapter, run.folder):
        # A user may have edited its dial.
        _copy(adapter, run.folder, but=(_ADAPTER_WEIGHTS, _ADAPTER_CONFIG))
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
