"""What every editor does, whatever its equations: tokens act, one action after another."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .controller import Controller
from .features import Features
from .memory import Memory
from .settings import EditorSettings
from .workspace import Workspace

# The gate is shut on text that the editor was not trained for. Relevance is the log-odds that a
# token is the task's, and doubt leaves the gate open.
SHUT_BELOW = -1.5
OPEN_ABOVE = 0.0
_PAIRS_AT_ONCE = 2**17  # of a token and a position that it attends to


class Route(NamedTuple):
    source: Tensor  # [tokens]
    target: Tensor
    acts: Tensor | None = None  # which tokens go on; None means all


class Routing(Protocol):
    def route(self, workspace: Workspace, budget: int) -> Route: ...


class ActionResult(NamedTuple):
    """One action of the tokens that took it."""

    workspace: Workspace  # afterwards
    source: Tensor
    target: Tensor
    work: Tensor  # [tokens, positions]: how much it did at each, for traces
    is_active: Tensor | None = None  # [tokens]; None where stopped tokens have left the batch


class Editor(nn.Module):
    """A subclass gives the equations, as the methods up to `shift`."""

    taps: int  # how many of the backbone's layers it reads
    is_centred: Tensor  # 1 once `fit_normalisation` has run
    controller: Controller
    learns_in_parts = False  # or stage B trains it as a whole

    def __init__(self, settings: EditorSettings) -> None:
        super().__init__()
        self.settings = settings

    def fit_normalisation(
        self, head_weight: Tensor, ids: Tensor, features: Features, answers: Tensor | None = None
    ) -> None:
        """Fix the inputs' statistics, once, from a sample of training tokens and their features.

        `answers` are the tokens that it will be trained to say, if those are known.
        """

    def expect_labels(self, count: int) -> None:
        """Start a probe for so many labels, if it can have one."""

    def encode_tokens(
        self,
        head_weight: Tensor,
        ids: Tensor,
        features: Features,
        attention_mask: Tensor,
        starts: Tensor | None = None,
        earlier: Any = None,
        kept: Tensor | None = None,
    ) -> Memory:
        """The `earlier` memory, followed by these tokens. `ids` is [batch, new].

        `kept`, [batch, 1, taps, d], scales the features' channels for dropout.
        """
        raise NotImplementedError

    def relevance_of(self, memory: Any, sequences: Tensor, positions: Tensor) -> Tensor:
        """The log-odds that the editor was trained for each of these tokens."""
        return torch.zeros(len(sequences), device=sequences.device)

    def gate_inputs(
        self, head_weight: Tensor, ids: Tensor, features: Features, attention_mask: Tensor
    ) -> Tensor | None:
        """What `relevance` is a linear layer of, in a right-padded batch; None without a gate."""

    def tokens_at_once(self, length: int) -> int:
        """How many may think together in a text of this length, which bounds memory."""
        return max(1, _PAIRS_AT_ONCE // length)

    def begin(self, memory: Any, sequences: Tensor, positions: Tensor, hidden: Tensor) -> Workspace:
        """The workspaces of the tokens at (`sequences`, `positions`), whose h is `hidden`."""
        raise NotImplementedError

    def fixed_terms(self, memory: Any, workspace: Workspace) -> Any:
        """What all the actions of these tokens share."""
        raise NotImplementedError

    def act(self, workspace: Workspace, fixed: Any, source: Tensor, target: Tensor) -> ActionResult:
        """One action: read a slot, consult the text, write a slot."""
        raise NotImplementedError

    def shift(self, workspace: Workspace, total: Tensor) -> Tensor:
        """h' - h where the gate is open, if sum(Z) is `total`."""
        raise NotImplementedError

    def read_out(self, workspace: Workspace) -> Tensor:
        """h'."""
        return self.edited(workspace, workspace.total) if workspace.step else workspace.hidden

    def edited(self, workspace: Workspace, total: Tensor) -> Tensor:
        """h', for tokens that have acted."""
        hidden = workspace.hidden
        return (hidden + _gated(self.shift(workspace, total), workspace.relevance)).to(hidden.dtype)

    def in_chunks(
        self,
        memory: Memory,
        sequences: Tensor,
        positions: Tensor,
        hidden: Tensor,
        most: int | None = None,
    ) -> Iterator[Workspace]:
        """`begin`, for as many tokens at a time as fit, and at `most` so many."""
        size = min(self.tokens_at_once(memory.length), most or len(sequences))
        for index in torch.arange(len(sequences), device=sequences.device).split(size):
            start = self.begin(memory, sequences[index], positions[index], hidden[index])
            yield replace(start, index=index)

    def actions(
        self,
        memory: Memory,
        workspace: Workspace,
        router: Routing,
        budget: int,
        is_active: Tensor | None = None,
    ) -> Iterator[ActionResult]:
        """Action after action. A token that stops leaves the batch, and costs nothing more.

        Reading a decision back would make an accelerator wait. So given `is_active`, [tokens], the
        loop can end early only before the first action. After that it runs the whole budget, and
        a token that stops has its flag cleared, so that its later results are discarded.
        """
        fixed = None
        while workspace.step < budget:
            source, target, acts = router.route(workspace, budget)
            if acts is not None and is_active is not None:
                is_active = is_active & acts
                if workspace.step == 0 and not is_active.any():
                    return
            elif acts is not None and not acts.all():
                going = acts.nonzero()[:, 0]
                if not len(going):
                    return
                workspace = workspace.select(going)
                source = source[going]
                target = target[going]
                fixed = None
            fixed = fixed or self.fixed_terms(memory, workspace)
            result = self.act(workspace, fixed, source, target)
            workspace = result.workspace
            yield result._replace(is_active=is_active)

    def think(
        self,
        memory: Memory,
        sequences: Tensor,
        positions: Tensor,
        hidden: Tensor,
        router: Routing,
        budget: int,
        is_gated: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`sequences`, `positions`), in order.

        A token whose gate is shut takes no action, except in training, which may open it.
        Tokens that are known to be the task's are not gated.
        """
        memory, positions = memory.without_gaps(sequences, positions)
        thinking = torch.arange(len(sequences), device=sequences.device)
        if is_gated and not (self.training and torch.is_grad_enabled()):
            thinking = thinking[self.relevance_of(memory, sequences, positions) > SHUT_BELOW]
        if not len(thinking):
            return hidden, torch.zeros_like(sequences)

        def spend(index: Tensor) -> tuple[Tensor, Tensor]:
            start = self.begin(memory, sequences[index], positions[index], hidden[index])
            start = start if is_gated else with_open_gate(start)
            return self.spend(memory, replace(start, index=index), router, budget)

        chunks = thinking.split(self.tokens_at_once(memory.length))
        if len(chunks) > 1 and torch.is_grad_enabled():
            spent = [checkpoint(spend, chunk, use_reentrant=False) for chunk in chunks]
        else:
            spent = [spend(chunk) for chunk in chunks]
        edited, actions = (torch.cat(parts) for parts in zip(*spent, strict=True))
        taken = torch.zeros_like(sequences).index_copy(0, thinking, actions)
        return hidden.index_copy(0, thinking, edited), taken

    def spend(
        self,
        memory: Memory,
        start: Workspace,
        router: Routing,
        budget: int,
        is_active: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, of begun tokens. `is_active` is as in `actions`."""
        total = start.total
        actions = torch.zeros_like(start.index)
        result = None
        for result in self.actions(memory, start, router, budget, is_active):
            now = result.workspace
            if result.is_active is None:
                at = torch.searchsorted(start.index, now.index)
                total = total.index_copy(0, at, now.total)
                actions = actions.index_fill(0, at, now.step)
            else:
                total = now.total.where(result.is_active[:, None], total)
                actions = actions + result.is_active
        if result is None:
            return start.hidden, actions
        return self.edited(start, total).where(actions[:, None] > 0, start.hidden), actions


def with_open_gate(workspace: Workspace) -> Workspace:
    return replace(workspace, relevance=workspace.relevance.clamp(min=OPEN_ABOVE))


def _gated(shift: Tensor, relevance: Tensor) -> Tensor:
    """`shift` is [tokens, d], and `relevance` [tokens]."""
    if torch.is_grad_enabled():
        return _OpensUnderTraining.apply(shift, relevance)
    return shift * _openness(relevance)


def _openness(relevance: Tensor) -> Tensor:
    return ((relevance[:, None] - SHUT_BELOW) / (OPEN_ABOVE - SHUT_BELOW)).clamp(0, 1)


class _OpensUnderTraining(torch.autograd.Function):
    """A token that has a loss is relevant: its gate is pushed open, and its shift learns meanwhile.

    With the true gradient, an editor that is shut on a new task could never be trained on it.
    """

    @staticmethod
    def forward(ctx: Any, shift: Tensor, relevance: Tensor) -> Tensor:
        ctx.save_for_backward(relevance)
        return shift * _openness(relevance)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (relevance,) = ctx.saved_tensors
        return gradient, -gradient.norm(dim=-1) * (relevance < OPEN_ABOVE)
