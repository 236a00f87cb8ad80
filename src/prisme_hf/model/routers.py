"""Routers: each token's next action, or the decision to stop."""

from collections.abc import Callable

import torch
from torch import Tensor

from .errors import UnsupportedError
from .settings import SLOTS
from .thinking import Editor, Route
from .workspace import Workspace

Head = Callable[[Tensor], Tensor]  # hidden states to logits


class Router:
    """Round robin until the budget is spent. Override `pair`, `acts` or both for another rule.

    A router keeps no state between calls and treats each token alone: that is why cached,
    uncached and batched runs agree.
    """

    def __init__(self, editor: Editor, head: Head) -> None:
        self.editor = editor
        self.head = head
        self.settings = editor.settings

    def pair(self, workspace: Workspace) -> tuple[Tensor, Tensor]:
        """The slot that each token reads, and another that it writes."""
        source = torch.zeros_like(workspace.index) + workspace.step
        return source, source + 1

    def acts(self, workspace: Workspace) -> Tensor | None:
        """A boolean per token, or None if all of them act."""
        return None

    def route(self, workspace: Workspace, budget: int) -> Route:
        return Route(*self.pair(workspace), self.acts(workspace))


class FixedRouter(Router):
    def pair(self, workspace: Workspace) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(workspace.index), torch.ones_like(workspace.index)


def mix_bits(values: Tensor) -> Tensor:
    """A 32-bit hash of each integer, the same on every device."""
    for _ in range(2):
        values = values & 0xFFFFFFFF
        values = (values ^ (values >> 16)) * 0x45D9F3B
    values = values & 0xFFFFFFFF
    return values ^ (values >> 16)


class RandomRouter(Router):
    """Pairs hashed from (seed, position, step). Training gives each token a seed of its own."""

    def __init__(self, editor: Editor, head: Head, seeds: Tensor | None = None) -> None:
        super().__init__(editor, head)
        self.seeds = seeds

    def pair(self, workspace: Workspace) -> tuple[Tensor, Tensor]:
        seed = self.settings.route_seed if self.seeds is None else self.seeds[workspace.index]
        bits = mix_bits(
            seed * 0x3779B1 + workspace.position * 0x85EBCA6B + workspace.step * 0xC2B2AE35
        )
        source = bits % SLOTS
        return source, (source + 1 + bits // SLOTS % (SLOTS - 1)) % SLOTS


class EntropyRouter(Router):
    """Stops once the output is confident. Every decision costs a call of the LM head."""

    def signal(self, workspace: Workspace) -> Tensor:
        logits = self.head(self.editor.read_out(workspace)).float()
        return torch.special.entr(logits.softmax(-1)).sum(-1)

    def acts(self, workspace: Workspace) -> Tensor:
        return self.signal(workspace) >= self.settings.entropy_threshold


class NormRouter(Router):
    """Stops once an action barely moves the output, measured against the length of h."""

    def signal(self, workspace: Workspace) -> Tensor:
        if workspace.step == 0:
            return torch.full_like(workspace.index, torch.inf, dtype=torch.float32)
        change = self.editor.shift(workspace, workspace.total)
        if workspace.step > 1:
            change = change - self.editor.shift(workspace, workspace.total - workspace.last_edit)
        return change.float().norm(dim=-1) / workspace.hidden.float().norm(dim=-1)

    def acts(self, workspace: Workspace) -> Tensor:
        return self.signal(workspace) >= self.settings.norm_threshold


class ValueRouter(Router):
    """The controller's best action, for as long as some horizon is worth its cost."""

    def pair(self, workspace: Workspace) -> tuple[Tensor, Tensor]:
        return self.editor.controller.forecast(workspace).best_action()[:2]

    def route(self, workspace: Workspace, budget: int) -> Route:
        forecast = self.editor.controller.forecast(workspace)
        source, target, advantage = forecast.best_action()
        if count := self.settings.value_actions:
            return Route(source, target, torch.full_like(source, workspace.step) < count)
        cost = self.settings.value_lambda
        caution = self.settings.value_kappa
        worth = forecast.worth(advantage, budget - workspace.step, cost, caution)
        return Route(source, target, worth > 0)


class ValueStopRouter(ValueRouter):
    """An ablation: the controller decides when to stop, and the pairs are random."""

    def route(self, workspace: Workspace, budget: int) -> Route:
        pair = RandomRouter(self.editor, self.head).pair(workspace)
        return Route(*pair, super().route(workspace, budget).acts)


ROUTERS: dict[str, type[Router]] = {
    "random": RandomRouter,
    "uniform": Router,
    "fixed": FixedRouter,
    "entropy": EntropyRouter,
    "norm": NormRouter,
    "value": ValueRouter,
    "value-stop": ValueStopRouter,
}


def register_router(name: str, router: type[Router]) -> None:
    """Make a `Router` subclass available as `router=name`, in models and in `prisme eval`."""
    if not (isinstance(router, type) and issubclass(router, Router)):
        raise TypeError(f"a router must be a subclass of prisme_hf.Router, not {router!r}")
    if ROUTERS.setdefault(name, router) is not router:
        raise UnsupportedError(f"another router is already named {name!r}")


def router_class(name: str) -> type[Router]:
    if not isinstance(name, str) or name not in ROUTERS:
        raise UnsupportedError(f"unknown router {name!r}; choose from: {', '.join(ROUTERS)}")
    return ROUTERS[name]
