"""Time spent, kept on disk so that a cap survives a kill and a requeue."""

import time
from dataclasses import dataclass
from pathlib import Path

from ..ranks import node_count
from ..storage import read_json, write_json

FILE = "clock.json"


@dataclass(frozen=True)
class Cap:
    """Node-hours that the jobs working in `folders` may spend between them."""

    node_hours: float
    folders: tuple[Path, ...]


def time_spent(folder: Path) -> dict[str, float]:
    path = folder / FILE
    return read_json(path) if path.exists() else {"seconds": 0, "node_seconds": 0}


class Clock:
    def __init__(self, folder: Path, cap: Cap | None = None) -> None:
        self.folder, self.cap, self.started = folder, cap, time.monotonic()
        self.before = time_spent(folder)
        self.elsewhere = self._spent_elsewhere()

    def read(self) -> dict[str, float]:
        now = time.monotonic() - self.started
        return {
            "seconds": self.before["seconds"] + now,
            "node_seconds": self.before["node_seconds"] + now * node_count(),
        }

    def record(self) -> None:
        """Store this job's time, and catch up with that of the jobs running beside it."""
        write_json(self.folder / FILE, self.read())
        self.elsewhere = self._spent_elsewhere()

    def is_up(self) -> bool:
        spent = self.read()["node_seconds"] + self.elsewhere
        return self.cap is not None and spent >= 3600 * self.cap.node_hours

    def _spent_elsewhere(self) -> float:
        others = set(self.cap.folders if self.cap else ()) - {self.folder}
        return sum(time_spent(folder)["node_seconds"] for folder in others)
