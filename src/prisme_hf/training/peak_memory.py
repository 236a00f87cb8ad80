"""Peak memory of a stretch of training."""

import threading
from typing import Self

import psutil
import torch

from ..allocator import release_free_memory

_SAMPLE_SECONDS = 0.02


class PeakMemory:
    """On a GPU, the most that tensors held. On a CPU, the process's private memory, sampled.

    Stored states are memory-mapped, and the system can drop their pages, so they do not count.
    """

    def __enter__(self) -> Self:
        release_free_memory()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.megabytes = 0.0
        self.finished = threading.Event()
        self.sampler = threading.Thread(target=self._sample, daemon=True)
        self.sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.finished.set()
        self.sampler.join()
        if torch.cuda.is_available():
            self.megabytes = torch.cuda.max_memory_allocated() / 1e6

    def _sample(self) -> None:
        process = psutil.Process()
        while not self.finished.wait(_SAMPLE_SECONDS):
            used = process.memory_info()
            self.megabytes = max(self.megabytes, (used.rss - getattr(used, "shared", 0)) / 1e6)
