"""The editor's starting weights: a circuit that already follows a chain of mentions, faintly.

From a plain random start, the step from one hop to several comes late or never.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from .editor import Editor

# Of the mean variance. It keeps directions that the sample happens to lack from being blown up.
_WHITENING_FLOOR = 0.1


@torch.no_grad()
def start_editor(editor: "Editor", head_weight: Tensor) -> None:
    settings = editor.settings
    width = settings.width
    window = settings.key_window
    # Until `Editor.centre` has seen data, the whole vocabulary stands in for it.
    editor.token_mean.copy_(head_weight.mean(0, dtype=torch.float32))
    nn.init.orthogonal_(editor.note_token.weight, gain=max(1, width / head_weight.shape[1]) ** 0.5)
    for name, vectors in editor.named_parameters(recurse=False):
        if name in ("step", "source", "target"):
            vectors.normal_(std=0.2)  # these break the symmetry between steps and slots

    # What was written, and what was just said, become the query; ...
    identity = torch.eye(width, device=head_weight.device)
    editor.read_total.weight.mul_(0.3).add_(identity, alpha=0.5)
    editor.context_notes.weight.mul_(0.5).add_(
        identity.repeat(1, settings.context_window), alpha=0.4
    )
    # ... each head finds the same thing a few tokens before the one that it attends to; ...
    queries = editor.query.weight.mul_(0.3).view(settings.heads, settings.head_size, width)
    keys = editor.key.weight.mul_(0.3).view(*queries.shape[:2], window, width)
    for head in range(settings.heads):
        shared = nn.init.orthogonal_(torch.empty_like(queries[head]))
        queries[head] += shared
        keys[head, :, 1 + head % (window - 1) if window > 1 else 0] += shared
    # ... and the note that it fetches is copied to the output.
    editor.offset[:, 0] = 1
    editor.gate.weight.mul_(0.1)
    editor.gate.bias.fill_(0.5)
    editor.copy_gain.fill_(0.3)

    editor.mix_notes.weight.mul_(0.3)
    editor.contract.weight.mul_(0.3)
    for weight in (editor.match.weight, editor.match.bias, editor.write.weight):
        weight.zero_()
    controller = editor.controller
    for weight in (
        controller.step,
        *controller.predict.parameters(),
        controller.slot_advantage.weight,
    ):
        weight.zero_()


@torch.no_grad()
def whiten_notes(editor: "Editor", tokens: Tensor) -> None:
    """Turn A so that the data's distinct `tokens`, [count, d], get notes that differ the most.

    A pretrained model's digits are nearly parallel, and a random projection would blur them.
    """
    if len(tokens) < 2:
        return
    variances, directions = torch.linalg.eigh(tokens.T @ tokens / len(tokens))
    kept = min(len(tokens), len(variances))
    floor = _WHITENING_FLOOR * variances[-kept:].mean()
    weight = editor.note_token.weight
    weight.copy_(weight @ (directions * (variances + floor).rsqrt()) @ directions.T)
    weight.div_((tokens @ weight.T).square().mean().sqrt())
