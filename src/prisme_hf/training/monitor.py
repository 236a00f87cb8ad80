"""Loss, speed and time left: to the terminal, a JSONL log and Accelerate's trackers."""

import json
import time
from pathlib import Path
from statistics import fmean

import torch
from accelerate import Accelerator

from ..errors import PrismeError
from ..storage import FORMAT
from .checkpoint import Progress

LOG_FILE = "log.jsonl"
LOG_SECONDS = 5
# Dense bfloat16 peaks, by a part of the device's name; the first match counts.
PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
}


def peak_flops(device_name: str) -> float | None:
    return next((1e12 * peak for name, peak in PEAK_TERAFLOPS.items() if name in device_name), None)


class Monitor:
    def __init__(
        self,
        accelerator: Accelerator,
        folder: Path,
        progress: Progress,
        flops_per_token: float | None,
    ) -> None:
        self.accelerator = accelerator
        self.path = folder / LOG_FILE
        self.progress = progress
        on_gpu = accelerator.device.type == "cuda"
        peak = peak_flops(torch.cuda.get_device_name()) if on_gpu else None
        self.utilisation_per_token = (
            flops_per_token / (peak * accelerator.num_processes)
            if flops_per_token and peak
            else None
        )
        self.summary = ""
        self._start_interval()

    def observe(self, loss: float, rate: float) -> bool:
        """Count one step, and say whether a log entry was due."""
        progress = self.progress
        self.losses.append(loss)
        elapsed = time.monotonic() - self.since
        if elapsed < LOG_SECONDS and progress.steps not in (1, progress.last_step):
            return False
        speed = (progress.tokens - self.tokens) / elapsed
        values = {
            "loss": fmean(self.losses),
            "learning_rate": rate,
            "tokens_per_second": speed,
            "seconds_left": elapsed / len(self.losses) * (progress.last_step - progress.steps),
        }
        self.summary = f"loss {values['loss']:.3f}, {speed:,.0f} tokens/s"
        if self.utilisation_per_token:
            values["mfu"] = speed * self.utilisation_per_token
            self.summary += f", MFU {values['mfu']:.0%}"
        self.accelerator.log(values, step=progress.steps)
        if self.accelerator.is_main_process:
            self._append({"format": FORMAT, "step": progress.steps, **values})
        self._start_interval()
        return True

    def _start_interval(self) -> None:
        self.losses: list[float] = []
        self.since = time.monotonic()
        self.tokens = self.progress.tokens

    def _append(self, entry: dict[str, float]) -> None:
        try:
            with self.path.open("a") as log:
                log.write(json.dumps(entry) + "\n")
        except OSError as error:
            raise PrismeError(f"could not write {self.path}: {error.strerror}") from error
