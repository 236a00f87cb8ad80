"""The whole backbone, trained on for the adapters' steps: more training, and no more thinking."""

from ..config.study import StudyConfig
from .registry import register_system
from .sizing import planned_parameters
from .spec import Cost, SystemSpec


@register_system
class Continued(SystemSpec):
    name = "continued"

    def cost(self, config: StudyConfig) -> Cost:
        _, steps, tokens, _ = super().cost(config)
        parameters = planned_parameters(config)
        return Cost(parameters, steps, tokens, 6 * parameters * tokens)
