"""The editor that some settings describe."""

from torch import Tensor

from .editor import Editor
from .format_1 import Format1Editor
from .format_2 import Format2Editor
from .settings import EditorSettings


def make_editor(settings: EditorSettings, head_weight: Tensor) -> Editor:
    """`head_weight` is the LM head's, [vocabulary, d]."""
    return (Format1Editor if settings.prisme_format == 1 else Format2Editor)(settings, head_weight)
