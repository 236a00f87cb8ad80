"""The editor that some settings describe."""

from torch import Tensor

from .editor import MarksEditor
from .format_1 import Format1Editor
from .format_2 import Format2Editor
from .settings import EditorSettings
from .thinking import Editor

_FORMATS = {1: Format1Editor, 2: Format2Editor, 3: MarksEditor, 4: MarksEditor}


def make_editor(settings: EditorSettings, head_weight: Tensor) -> Editor:
    """`head_weight` is the LM head's, [vocabulary, d]."""
    return _FORMATS[settings.prisme_format](settings, head_weight)
