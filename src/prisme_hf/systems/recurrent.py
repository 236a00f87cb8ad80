"""The recurrent adapter: one state and no slots, with as many parameters as PRISME."""

from .dense import Dense
from .registry import register_system


@register_system
class Recurrent(Dense):
    name = "recurrent"
    title = "The recurrent adapter"
    kind = "recurrent"
