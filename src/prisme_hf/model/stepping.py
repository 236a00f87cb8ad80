"""Decoding at batch 1: one token at the end of one unpadded text.

Here time goes on calls rather than on arithmetic, so the token skips the masks, the chunks and the
indexing that a batch needs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .cache import EditorCache
from .editor import Editor
from .features import Features
from .gate import SHUT_BELOW
from .memory import Memory
from .routers import Router
from .workspace import Workspace


class Step(NamedTuple):
    past: Memory
    head_rows: Tensor
    ids: Tensor  # [1, 1]
    features: Features  # [1, 1, taps, d]


class StepOutput(NamedTuple):
    memory: Memory  # with the new token
    edited: Tensor  # h': [1, d]
    actions: Tensor  # [1, 1]


def can_step(editor: Editor, cache: EditorCache) -> bool:
    """Plain inference, after some noted tokens with no padding among them."""
    memory = cache.memory
    if memory is None or cache.waiting is not None or not editor.can_step:
        return False
    return (
        not (torch.is_grad_enabled() or torch.is_autocast_enabled(memory.positions.device.type))
        and cache.is_one_text()
    )


def noted(editor: Editor, step: Step) -> tuple[Memory, Tensor, Tensor]:
    """The memory with the new token, and that token's row and column."""
    real = torch.ones_like(step.ids, dtype=torch.bool)
    memory = editor.memorise(step.head_rows, step.ids, step.features, real, earlier=step.past)
    column = memory.positions[0, -1:]
    return memory, torch.zeros_like(column), column


def think_step(router: Router, budget: int, step: Step) -> StepOutput:
    editor = router.editor
    memory, row, column = noted(editor, step)
    hidden = step.features[0, :, -1]
    if not hidden.is_cpu:
        start = editor.begin(memory, row, column, hidden)
        return StepOutput(memory, *think_without_waiting(router, budget, memory, start))
    if editor.relevance_of(memory, row, column) <= SHUT_BELOW:
        return StepOutput(memory, hidden, row[None])
    workspace = editor.begin(memory, row, column, hidden)
    for result in editor.actions(memory, workspace, router, budget):
        workspace = result.workspace
    return StepOutput(memory, editor.read_out(workspace), row[None] + workspace.step)


def think_without_waiting(
    router: Router, budget: int, memory: Memory, start: Workspace
) -> tuple[Tensor, Tensor]:
    """h' and the actions taken. A token that stops goes on acting, and its edits are discarded.

    An accelerator works ahead of Python, and every decision read back would make it wait. The only
    one read is an adaptive router's first, so that a token which declines costs no action.
    """
    editor = router.editor
    workspace = start
    total = start.total
    actions = torch.zeros_like(start.index)
    is_going = start.relevance > SHUT_BELOW
    fixed = None
    for step in range(budget):
        source, target, acts = router.route(workspace, budget)
        is_going = is_going if acts is None else is_going & acts
        if step == 0 and acts is not None and not is_going:
            return start.hidden, actions[None]
        fixed = fixed or editor.fixed_terms(memory, start)
        workspace = editor.act(workspace, fixed, source, target).workspace
        total = workspace.total.where(is_going, total)
        actions = actions + is_going
    return editor.edited(start, total), actions[None]
