"""What every editor does, whatever its equations: tokens act, one action after another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .attention import AttentionInputs
from .controller import Controller
from .features import Features
from .gate import gated
from .memory import Memory
from .routers import Router
from .settings import EditorSettings
from .workspace import Workspace

# Tokens think in chunks of at most this many (token, column) pairs, which bounds memory.
CHUNK_PAIRS = 2**17


class ActionResult(NamedTuple):
    """One action of the tokens that took it."""

    workspace: Workspace  # afterwards
    source: Tensor
    target: Tensor
    attention: Tensor  # [tokens, heads, columns]: the weight with which each note was fetched


class Editor(nn.Module):
    """A subclass gives the equations, as the methods up to `shift`."""

    settings: EditorSettings
    taps: int  # how many of the backbone's layers it reads
    step: Tensor
    is_centred: Tensor
    controller: Controller

    def centre(self, head_rows: Tensor, ids: Tensor, features: Features) -> None:
        """Fix the inputs' statistics from a sample of training tokens and their features."""
        raise NotImplementedError

    def memorise(
        self,
        tokens: Tensor,
        features: Features,
        real: Tensor,
        starts: Tensor | None = None,
        earlier: Any = None,
        kept: Tensor | None = None,
    ) -> Memory:
        """The `earlier` memory and these tokens, which are LM-head rows: [batch, columns, d].

        `kept`, [batch, 1, taps, d], scales the features' channels for dropout.
        """
        raise NotImplementedError

    def begin(self, memory: Any, rows: Tensor, columns: Tensor, hidden: Tensor) -> Workspace:
        """The workspaces of the tokens at (`rows`, `columns`), whose final states are `hidden`."""
        raise NotImplementedError

    def begin_step(self, past: Any, token: Tensor, features: Features) -> tuple[Memory, Workspace]:
        """`memorise` and `begin` for one token, [1, d], at the end of one unpadded text."""
        raise NotImplementedError

    def fixed_terms(self, workspace: Workspace, text: AttentionInputs) -> Any:
        """What all the actions of these tokens share."""
        raise NotImplementedError

    def act(self, workspace: Workspace, fixed: Any, source: Tensor, target: Tensor) -> ActionResult:
        """One action: read a slot, look once into the text, write a slot."""
        raise NotImplementedError

    def shift(self, total: Tensor) -> Tensor:
        """h' - h where the gate is open, from sum(Z)."""
        raise NotImplementedError

    def read_out(self, workspace: Workspace) -> Tensor:
        """h'."""
        if workspace.step == 0:
            return workspace.hidden
        return self.edited(workspace.hidden, workspace.total, workspace.relevance)

    def edited(self, hidden: Tensor, total: Tensor, relevance: Tensor) -> Tensor:
        """h', for tokens that have acted."""
        return (hidden + gated(self.shift(total), relevance)).to(hidden.dtype)

    def actions(
        self, memory: Memory, workspace: Workspace, router: Router, budget: int
    ) -> Iterator[ActionResult]:
        """Action after action. A token that stops leaves the batch, and costs nothing more."""
        fixed = None
        while workspace.step < budget:
            source, target, acts = router.route(workspace, budget)
            if acts is not None and not acts.all():
                going = acts.nonzero()[:, 0]
                if not len(going):
                    return
                workspace = workspace.select(going)
                source = source[going]
                target = target[going]
                fixed = None
            if fixed is None:
                text = AttentionInputs.of(memory, workspace.row, workspace.column)
                fixed = self.fixed_terms(workspace, text)
            result = self.act(workspace, fixed, source, target)
            workspace = result.workspace
            yield result

    def think(
        self,
        memory: Memory,
        rows: Tensor,
        columns: Tensor,
        hidden: Tensor,
        router: Router,
        budget: int,
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`rows`, `columns`); `rows` is sorted."""
        if not len(rows):  # a chunk of nothing but padding
            return hidden, torch.zeros_like(rows)
        memory, columns = memory.without_gaps(rows, columns)
        whole = self.begin(memory, rows, columns, hidden)

        def spend(workspace: Workspace) -> tuple[Tensor, Tensor]:
            total = workspace.total
            actions = torch.zeros_like(workspace.index)
            for result in self.actions(memory, workspace, router, budget):
                now = result.workspace
                at = now.index - workspace.index[0]
                total = total.index_copy(0, at, now.total)
                actions = actions.index_fill(0, at, now.step)
            return total, actions

        chunks = whole.split(max(1, CHUNK_PAIRS // memory.length))
        if len(chunks) > 1 and torch.is_grad_enabled():
            spent = [checkpoint(spend, chunk, use_reentrant=False) for chunk in chunks]
        else:
            spent = [spend(chunk) for chunk in chunks]
        total, actions = (torch.cat(parts) for parts in zip(*spent, strict=True))
        acted = actions.nonzero()[:, 0]
        edited = self.edited(hidden[acted], total[acted], whole.relevance[acted])
        return hidden.index_copy(0, acted, edited), actions
