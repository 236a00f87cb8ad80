"""Decoding at batch 1: one token at the end of one unpadded text.

Here time goes on calls rather than on arithmetic, so the editor is handed its inputs directly,
without the masks and the indexing that a batch needs.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .attention import AttentionInputs
from .cache import EditorCache
from .editor import Editor
from .features import Features
from .memory import Memory
from .routers import Router
from .workspace import Workspace


class StepOutput(NamedTuple):
    memory: Memory  # with the new token
    edited: Tensor  # h': [1, d]
    actions: Tensor  # [1, 1]


def can_step(editor: Editor, cache: EditorCache) -> bool:
    """Plain inference, after a full window of noted tokens with no padding among them."""
    memory = cache.memory
    if memory is None or cache.waiting is not None:
        return False
    return (
        not (torch.is_grad_enabled() or torch.is_autocast_enabled(memory.notes.device.type))
        and editor.step.dtype == memory.notes.dtype
        and memory.length > max(editor.settings.key_window, editor.settings.context_window)
        and memory.positions[0, -1].item() == memory.length - 1
    )


def terms_at_the_end(editor: Editor, memory: Memory, workspace: Workspace) -> Any:
    """The fixed terms of a token that sees every column."""
    distance = workspace.column - memory.positions
    return editor.fixed_terms(workspace, AttentionInputs(memory.keys, memory.notes, distance))


def think_step(
    router: Router, budget: int, past: Memory, token: Tensor, features: Features
) -> StepOutput:
    """`token` is the new token's LM-head row, [1, d]."""
    editor = router.editor
    memory, workspace = editor.begin_step(past, token, features)
    fixed = None
    while workspace.step < budget:
        source, target, acts = router.route(workspace, budget)
        if acts is not None and not acts:
            break
        fixed = fixed or terms_at_the_end(editor, memory, workspace)
        workspace = editor.act(workspace, fixed, source, target).workspace
    actions = workspace.index.new_full((1, 1), workspace.step)
    return StepOutput(memory, editor.read_out(workspace), actions)
