"""The dense editor: PRISME's weights, but every action writes all 16 slots."""

from ..config.study import StudyConfig
from ..scoring.system import Dial
from .prisme import Prisme
from .registry import register_system


@register_system
class Dense(Prisme):
    name = "dense"
    title = "The dense editor"
    kind = "dense"
    has_oracles = False

    def dials(self, config: StudyConfig) -> list[Dial]:
        """It has no pairs to choose, so one schedule and the controller cover it."""
        routers = (config.evaluation.schedules[0], "value")
        return [dial for dial in super().dials(config) if dial.router in routers]
