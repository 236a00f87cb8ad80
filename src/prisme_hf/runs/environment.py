"""The hardware and the libraries with which a result was made."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from ..ranks import world

_LIBRARIES = ("prisme-hf", "torch", "transformers", "peft", "datasets", "accelerate")


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    return {"hardware": hardware(), "versions": versions}


def hardware() -> str:
    device = world().device
    if device.type != "cpu":
        named = getattr(torch.get_device_module(device), "get_device_name", None)
        return named(device) if named else f"{device.type} on {platform.machine()}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if "model name" in line)
    name = next(names, platform.machine())
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}), {psutil.cpu_count()} cores"
