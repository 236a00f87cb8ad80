"""The editor that some settings describe."""

from torch import Tensor

from .editor import MarksEditor
from .format_1 import Format1Editor
from .format_2 import Format2Editor
from .settings import EditorSettings
from .thinking import Editor

_BEFORE_MARKS = {1: Format1Editor, 2: Format2Editor}


def make_editor(settings: EditorSettings, head_weight: Tensor) -> Editor:
    """`head_weight` is the LM head's, [vocabulary, d]."""
    kind = MarksEditor if settings.has_marks() else _BEFORE_MARKS[settings.prisme_format]
    return kind(settings, head_weight)
