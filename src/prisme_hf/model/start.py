"""The editor's starting weights: a circuit that already follows a chain of mentions, faintly.

From a plain random start, the step from one hop to several comes late or never.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .ladder import ECHO_HEADS

if TYPE_CHECKING:
    from .format_2 import Format2Editor

_RESIDUAL_LAYERS = ("contract", "mix", "mix_values", "neighbours", "read", "read_total")


@torch.no_grad()
def start_editor(editor: "Format2Editor", head_weight: Tensor) -> None:
    settings = editor.settings
    reader = editor.reader
    for name, layer in editor.named_modules():
        if name.rpartition(".")[2] in _RESIDUAL_LAYERS and not name.startswith("controller"):
            layer.weight.mul_(0.3)
    for name, vectors in editor.named_parameters(recurse=False):
        if name in ("step", "source", "target"):
            vectors.normal_(std=0.2)  # these break the symmetry between steps and slots
    # Until `centre` has seen data, the whole vocabulary stands in for it.
    reader.token_mean.copy_(head_weight.mean(0, dtype=torch.float32))
    nn.init.orthogonal_(reader.coder, gain=max(1, settings.code_size / head_weight.shape[1]) ** 0.5)

    # The echo's heads reach from about three tokens to twenty.
    forget, role = reader.ladder.echo.mention.bias.view(ECHO_HEADS, -1)[:, :2].unbind(1)
    forget.copy_(1 + 2 * (torch.arange(ECHO_HEADS) >= ECHO_HEADS // 2))
    role.fill_(1)

    # Each head looks a few tokens after a mention of the code that is held, ...
    editor.match.weight.zero_()
    match = editor.match.bias.zero_().view(settings.heads, settings.context_window + 1, -1)
    for head in range(settings.heads):
        match[head, -1, head % max(1, settings.key_window - 1)] = 0.5
    # ... and the code that it finds there is held in its place, and copied to the output.
    editor.gate.weight.mul_(0.1)
    editor.gate.bias.fill_(2 / settings.heads)
    editor.copy_gain.fill_(0.3)
    for weight in (editor.write.weight, *editor.relevance.parameters()):
        weight.zero_()
    editor.controller.start()
