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
        and cache.is_one_text()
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
    if not features.is_cpu:
        return StepOutput(memory, *think_without_waiting(router, budget, memory, workspace))
    fixed = None
    for _ in range(router.most_actions(budget)):
        source, target, acts = router.route(workspace, budget)
        if acts is not None and not acts:
            break
        fixed = fixed or terms_at_the_end(editor, memory, workspace)
        workspace = editor.act(workspace, fixed, source, target).workspace
    actions = workspace.index.new_full((1, 1), workspace.step)
    return StepOutput(memory, editor.read_out(workspace), actions)


def think_without_waiting(
    router: Router, budget: int, memory: Memory, start: Workspace
) -> tuple[Tensor, Tensor]:
    """h' and the actions taken. A token that stops goes on acting, and its edits are discarded.

    An accelerator works ahead of Python, and every decision read back would make it wait. The only
    one read is the first, so that a token which declines costs no action.
    """
    editor = router.editor
    workspace = start
    total = start.total
    actions = torch.zeros_like(start.index)
    is_going = torch.ones_like(actions, dtype=torch.bool)
    fixed = None
    for step in range(router.most_actions(budget)):
        source, target, acts = router.route(workspace, budget)
        if step == 0 and acts is not None and not acts:
            return start.hidden, actions[None]
        fixed = fixed or terms_at_the_end(editor, memory, start)
        workspace = editor.act(workspace, fixed, source, target).workspace
        is_going = is_going if acts is None else is_going & acts
        total = workspace.total.where(is_going, total)
        actions = actions + is_going
    return editor.edited(start.hidden, total, start.relevance), actions[None]
