"""Peak memory of a stretch of work, on the devices that this process uses."""

import threading
from typing import ClassVar, Self

import psutil
import torch

from ..allocator import release_free_memory
from ..ranks import world

_SAMPLE_SECONDS = 0.05


def accelerators_in_use() -> list[torch.device]:
    """None on a CPU, even beside a GPU. A process that runs alone may spread a model over all."""
    own = world().device
    if own.type != getattr(torch.accelerator.current_accelerator(), "type", None):
        return []
    if own.type == "mps":
        return [own]
    every = (torch.device(own.type, index) for index in range(torch.accelerator.device_count()))
    return [device for device in every if torch.accelerator.memory_reserved(device)]


class PeakMemory:
    """On accelerators, the most that tensors held. On a CPU, the process's private memory.

    Stored states are memory-mapped, and the system can drop their pages, so they do not count.
    A CPU and an Apple GPU keep no peak of their own, so their memory is sampled.
    """

    _open: ClassVar[list["PeakMemory"]] = []

    def __enter__(self) -> Self:
        release_free_memory()
        for outer in self._open:  # whose peak is about to be reset
            outer._sample()
        for device in accelerators_in_use():
            if device.type != "mps":
                torch.accelerator.reset_peak_memory_stats(device)
        self.megabytes = self.megabytes_at_start = _bytes_used() / 1e6
        self._open.append(self)
        self._finished = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._sampler.join()
        self._sample()
        self._open.remove(self)

    def _keep_sampling(self) -> None:
        while not self._finished.wait(_SAMPLE_SECONDS):
            self._sample()

    def _sample(self) -> None:
        self.megabytes = max(self.megabytes, _bytes_used() / 1e6)


def _bytes_used() -> int:
    kind = world().device.type
    if kind == "mps":
        return torch.mps.current_allocated_memory()
    if kind == getattr(torch.accelerator.current_accelerator(), "type", None):
        return sum(map(torch.accelerator.max_memory_allocated, accelerators_in_use()))
    used = psutil.Process().memory_info()
    return getattr(used, "private", used.rss - getattr(used, "shared", 0))  # `private`: Windows
