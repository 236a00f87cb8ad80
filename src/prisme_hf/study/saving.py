"""Writing a trained system's folder, whole or not at all."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import PreTrainedTokenizerBase

from ..data.prompting import Prompting
from ..storage import write_json
from .folder import TRAINING

_LIBRARIES = ("prisme-hf", "torch", "transformers", "peft", "datasets", "accelerate")


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    return {"hardware": hardware(), "versions": versions}


def hardware() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next(
        (line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine()
    )
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {psutil.cpu_count()} cores"


def write_system(
    folder: Path,
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    prompting: Prompting,
    record: dict[str, Any],
) -> None:
    """`model` is None where the weights stay on the Hub."""
    if model is not None:
        stops = list(prompting.stop_token_ids)
        model.generation_config.update(eos_token_id=stops, pad_token_id=stops[0])
        model.save_pretrained(folder)
        (folder / "README.md").unlink(
            missing_ok=True
        )  # PEFT's blank form; publishing writes a card
    tokenizer.save_pretrained(folder)
    prompting.save(folder)
    write_json(folder / TRAINING, record | environment())
