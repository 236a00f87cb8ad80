"""All the stored states of one editor's training, by the name of their rows."""

from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedModel

from .. import timetable
from ..data.rows import TokenRows
from ..ranks import on_first_rank
from .clock import Clock
from .states import StateStore


class Stores(dict[str, StateStore]):
    """They share `cap_gb` in the order in which they are added. `work` gets the time spent."""

    def __init__(
        self, lm: PreTrainedModel, taps: int, folder: Path, cap_gb: float, work: Path
    ) -> None:
        super().__init__()
        self.lm = lm
        self.taps = taps
        self.folder = folder
        self.room_gb = cap_gb
        self.work = work
        self.by_digest: dict[str, StateStore] = {}  # a fit validates on its calibration rows

    def add(self, parts: Mapping[str, TokenRows | None]) -> None:
        timetable.begin("the backbone's states")
        clock = Clock(self.work)
        for name, rows in parts.items():
            if rows is None:
                continue
            if (digest := rows.digest()) not in self.by_digest:
                store = StateStore(self.lm, rows, self.folder, self.room_gb, self.taps)
                self.by_digest[digest] = store
                self.room_gb -= store.stored_gb
            self[name] = self.by_digest[digest]
        on_first_rank(clock.save)

    def among(self, *names: str) -> list[StateStore]:
        """Those of these that there are."""
        return [self[name] for name in names if name in self]
