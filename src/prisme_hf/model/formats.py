"""The editor that some settings describe."""

from torch import Tensor

from .editor import Editor
from .format_1 import Format1Editor
from .format_2 import Format2Editor
from .format_3 import Format3Editor
from .settings import EditorSettings

_FORMATS = {1: Format1Editor, 2: Format2Editor, 3: Format3Editor}


def make_editor(settings: EditorSettings, head_weight: Tensor) -> Editor:
    """`head_weight` is the LM head's, [vocabulary, d]."""
    return _FORMATS[settings.prisme_format](settings, head_weight)
