"""The phases of a long job with their expected times: one bar for all, and shares of a time limit.

Each phase calls `begin`, which does nothing unless a timetable is being followed.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .terminal import duration, progress, redirecting_progress

_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed}, {desc}"
_LEAST_LEFT = 0.1  # of its expected time, for a phase that is late


class Phase(NamedTuple):
    name: str
    seconds: float  # expected
    can_stop_early: bool = False  # so that it can be given a deadline


class Timetable:
    def __init__(self, phases: Sequence[Phase], deadline: float | None = None) -> None:
        """`deadline` is in `time.monotonic`."""
        self.later = deque(phases)
        self.deadline = deadline
        self.current = Phase("starting", 0)
        self.began = time.monotonic()

    def begin(self, name: str) -> float | None:
        """Pass over the phases before this one, and return its own deadline, if it has one."""
        self.began = time.monotonic()
        self.current = Phase(name, 0)
        if any(phase.name == name for phase in self.later):
            while (phase := self.later.popleft()).name != name:
                pass
            self.current = phase
        if self.deadline is None or not self.current.can_stop_early:
            return None
        fixed = sum(phase.seconds for phase in self.later if not phase.can_stop_early)
        flexible = sum(phase.seconds for phase in self.later if phase.can_stop_early)
        share = self.current.seconds / (self.current.seconds + flexible)
        return self.began + share * max(0, self.deadline - self.began - fixed)

    def seconds_left(self) -> float:
        expected = self.current.seconds
        own = max(expected - (time.monotonic() - self.began), _LEAST_LEFT * expected)
        return own + sum(phase.seconds for phase in self.later)


_FOLLOWED: ContextVar[Timetable | None] = ContextVar("timetable", default=None)


def begin(name: str) -> float | None:
    """As `Timetable.begin`, of the timetable that is being followed."""
    timetable = _FOLLOWED.get()
    return timetable.begin(name) if timetable else None


@contextmanager
def following(timetable: Timetable) -> Iterator[None]:
    started = time.monotonic()
    with progress("starting", total=1, bar_format=_BAR) as bar:

        def report(detail: str) -> None:
            left = timetable.seconds_left()
            spent = time.monotonic() - started
            parts = (f"about {duration(left)} left", timetable.current.name, detail)
            bar.set_description_str(", ".join(filter(None, parts)), refresh=False)
            bar.miniters = 0  # since it advances by less than 1
            bar.update(max(0, spent / (spent + left) - bar.n))

        token = _FOLLOWED.set(timetable)
        try:
            with redirecting_progress(report):
                yield
        finally:
            _FOLLOWED.reset(token)
        bar.set_description_str("done", refresh=False)
        bar.update(1 - bar.n)
