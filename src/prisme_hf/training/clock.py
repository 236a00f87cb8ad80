"""Time spent, kept on disk so that a cap survives a kill and a requeue."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..ranks import node_count, world
from ..storage import read_json_if_any, write_json

FILE = "clock.json"


@dataclass(frozen=True)
class Cap:
    """Node-hours that the jobs working under `folders` may spend between them."""

    node_hours: float
    folders: tuple[Path, ...]


def time_spent(folder: Path) -> dict[str, float]:
    nothing = {"seconds": 0, "node_seconds": 0, "core_seconds": 0}
    return nothing | read_json_if_any(folder / FILE)


class Clock:
    def __init__(self, folder: Path, cap: Cap | None = None) -> None:
        self.folder = folder
        self.cap = cap
        self.started = time.monotonic()
        self.started_on_cores = time.process_time()
        self.before = time_spent(folder)
        self.elsewhere = self._spent_elsewhere()

    def read(self) -> dict[str, float]:
        """Core-seconds are processor time, over all threads and ranks."""
        seconds = time.monotonic() - self.started
        on_cores = time.process_time() - self.started_on_cores
        return {
            "seconds": self.before["seconds"] + seconds,
            "node_seconds": self.before["node_seconds"] + seconds * node_count(),
            "core_seconds": self.before["core_seconds"] + on_cores * world().num_processes,
        }

    def save(self) -> None:
        """Store this job's time, and catch up with that of the jobs running beside it."""
        write_json(self.folder / FILE, self.read())
        self.elsewhere = self._spent_elsewhere()

    def is_up(self) -> bool:
        spent = self.read()["node_seconds"] + self.elsewhere
        return self.cap is not None and spent >= 3600 * self.cap.node_hours

    def _spent_elsewhere(self) -> float:
        clocks = (
            path for top in (self.cap.folders if self.cap else ()) for path in top.rglob(FILE)
        )
        others = {path.parent for path in clocks} - {self.folder}
        return sum(time_spent(folder)["node_seconds"] for folder in others)
