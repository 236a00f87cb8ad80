"""Decoding at batch 1: one token at the end of one unpadded text.

Here time goes on calls rather than on arithmetic, so the editor is handed its inputs directly,
without the masks and the indexing that a batch needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .attention import AttentionInputs
from .cache import EditorCache
from .editor import Editor, FixedTerms
from .memory import Memory
from .routers import Router
from .workspace import Workspace


class StepOutput(NamedTuple):
    memory: Memory  # with the new token
    edited: Tensor  # h': [1, d]
    actions: Tensor  # [1, 1]


def can_step(editor: Editor, cache: EditorCache) -> bool:
    """Plain inference, after a full window of noted tokens with no padding among them."""
    if cache.memory is None or cache.waiting is not None:
        return False
    _, notes, positions = cache.memory
    return (
        not (torch.is_grad_enabled() or torch.is_autocast_enabled(notes.device.type))
        and editor.step.dtype == notes.dtype
        and notes.shape[1] > max(editor.settings.key_window, editor.settings.context_window)
        and positions[0, -1].item() == notes.shape[1] - 1
    )


def begin_step(
    editor: Editor, past: Memory, token: Tensor, hidden: Tensor
) -> tuple[Memory, Workspace, FixedTerms]:
    """Note a token, and make it ready to act. `token` is its LM-head row, [1, d]."""
    settings = editor.settings
    notes = torch.cat([past.notes, editor.note(token, hidden)[None]], 1)
    window = notes[:, -max(settings.key_window, settings.context_window) :].flip(1)
    keys = torch.cat([past.keys, editor.key_of(window[:, : settings.key_window])[None]], 1)
    positions = torch.arange(notes.shape[1], device=notes.device)
    row = positions[:1]
    column = positions[-1:]
    recent = window[:, : settings.context_window]
    workspace = editor.empty_workspace(recent, hidden, row, column, position=column)
    text = AttentionInputs(keys, notes, distance=(column - positions)[None])
    return Memory(keys, notes, positions[None]), workspace, editor.fixed_terms(workspace, text)


def think_step(
    router: Router, budget: int, past: Memory, token: Tensor, hidden: Tensor
) -> StepOutput:
    editor = router.editor
    memory, workspace, fixed = begin_step(editor, past, token, hidden)
    while workspace.step < budget:
        source, target, acts = router.route(workspace, budget)
        if acts is not None and not acts:
            break
        workspace = editor.act(workspace, fixed, source, target).workspace
    actions = workspace.index.new_full((1, 1), workspace.step)
    return StepOutput(memory, editor.read_out(workspace), actions)
