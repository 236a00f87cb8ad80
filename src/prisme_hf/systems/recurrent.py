"""The recurrent adapter: one state and no slots, with as many parameters as PRISME."""

from ..config.study import StudyConfig
from ..scoring.system import Dial
from .dense import Dense
from .registry import register_system


@register_system
class Recurrent(Dense):
    name = "recurrent"
    title = "The recurrent adapter"
    kind = "recurrent"

    def dials(self, config: StudyConfig) -> list[Dial]:
        """Routers that differ only in their pairs of slots are all one to it."""
        repeats = {"random", "fixed", "value-stop"} - {config.evaluation.schedules[0]}
        return [dial for dial in super().dials(config) if dial.router not in repeats]
