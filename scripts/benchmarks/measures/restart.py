"""`prisme generate --fast-int8` in a second process, which finds the first one's graphs on disk."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import Figures, Options, pretrained, summary
from .server import save_adapters


def measure(options: Options) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        (adapter,) = save_adapters(pretrained.backbone(options), Path(folder), 1)
        _, *later = (_seconds(adapter) for _ in range(1 + options.size(3, 2)))
    return {"seconds from a second process's start to a fast token": summary(later)}


def _seconds(adapter: str) -> float:
    """The prompt gives one token, so the second is the first to come from the backbone's graph."""
    command = [sys.executable, "-u", "-m", "prisme_hf", "generate", adapter, "The river turns"]
    started = time.perf_counter()
    flags = ["--fast-int8", "--max-new-tokens", "2"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - started
    if process.returncode:
        raise SystemExit("the command failed")
    return seconds
