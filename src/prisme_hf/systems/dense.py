"""The dense editor: PRISME's weights, but every action writes all 16 slots."""

from .prisme import Prisme
from .registry import register_system


@register_system
class Dense(Prisme):
    name = "dense"
    title = "The dense editor"
    kind = "dense"
    has_oracles = False
