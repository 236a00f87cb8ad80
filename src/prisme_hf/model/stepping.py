"""Decoding at batch 1: the editor's own equations, without the bookkeeping of a batch.

Here the editor's time goes on calls and on reading its weights, not on arithmetic.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from .cache import MemoryLayer, Tokens
from .editor import Editor
from .memory import Memory, Sight
from .routers import Route, Router
from .workspace import Workspace


def is_next_of_one_text(editor: Editor, layer: MemoryLayer, tokens: Tokens) -> bool:
    """One real token, after a full window of noted ones with no padding among them."""
    noted, settings = layer.values.shape[1], editor.settings
    return (
        tokens.ids.numel() == 1
        and not layer.keys.shape[1]
        and noted > max(settings.key_window, settings.context_window)
        and layer.values[0, -1, -1].item() == noted - 1
        and bool(tokens.real)
        and not tokens.starts
    )


class Stepper:
    """The fast path overrides the last four methods with compiled ones."""

    def think(
        self, layer: MemoryLayer, token: Tensor, hidden: Tensor, router: Router, budget: int
    ) -> tuple[Tensor, int]:
        """h' and the number of actions. `token` is an LM-head row; it and `hidden` are [1, d]."""
        editor = router.editor
        layer.values, workspace, sight = self.begin(editor, layer.values, token, hidden)
        while workspace.step < budget:
            source, target, acts = self.route(router, workspace, budget)
            if acts is not None and not acts:
                break
            workspace = self.act(editor, workspace, sight, source, target)
        return self.read_out(editor, workspace), workspace.step

    def begin(
        self, editor: Editor, noted: Tensor, token: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Workspace, Sight]:
        size, column = editor.key.out_features, noted.shape[1]
        note = editor.note(token, hidden)[None]
        earlier = noted[:, column + 1 - editor.settings.key_window :, size:-1].flip(1)
        key = editor.key_of(torch.cat([note, earlier], 1))[None]
        noted = torch.cat([noted, torch.cat([key, note, noted[:, -1:, -1:] + 1], -1)], 1)
        keys, notes = noted[..., :size].to(key.dtype), noted[..., size:-1].to(key.dtype)
        distance = torch.arange(column, -1, -1, device=noted.device)[None]
        sight = Sight(keys, notes, F.normalize(notes, dim=-1, eps=1e-6), distance, distance >= 0)
        memory, at = Memory(keys, noted[..., size:]), distance.new_full((1,), column)
        return noted, editor.begin(memory, torch.zeros_like(at), at, hidden), sight

    def route(self, router: Router, workspace: Workspace, budget: int) -> Route:
        return router.route(workspace, budget)

    def act(
        self, editor: Editor, workspace: Workspace, sight: Sight, source: Tensor, target: Tensor
    ) -> Workspace:
        return editor.act(workspace, sight, source, target).workspace

    def read_out(self, editor: Editor, workspace: Workspace) -> Tensor:
        return editor.read_out(workspace)
