"""The fast path: the same model, with its one-token step compiled.

On a CPU a matrix-vector product is rewritten as multiply-and-sum, which the compiler fuses with
its neighbours into loops that read each weight once. Every length is symbolic, so one graph serves
all prompts, and one compiled action serves all budgets. On a GPU `generate` gets a static cache,
for which transformers itself compiles the step into a CUDA graph.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache, PreTrainedModel

from .backbone import decoder_of
from .cache import MemoryLayer
from .editor import Editor
from .memory import Sight
from .private import CompilerError, of_any_length, with_submodule
from .routers import Route, Router, ValueRouter
from .settings import MAX_BUDGET
from .stepping import Stepper
from .workspace import Workspace

# A shorter cache takes the stock path, since it would need a graph of its own.
_SHORTEST_CACHE = 2


class _MultiplyAndSum(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func is F.linear
            and args[0].numel() == args[0].shape[-1]
            and type(args[1]) is nn.Parameter
        ):
            product = (args[0][..., None, :] * args[1]).sum(-1)
            return product if len(args) < 3 or args[2] is None else product + args[2]
        return func(*args, **kwargs or {})


class Compiled:
    """A function compiled on first use. Without a compiler, it says so once and runs as it is."""

    failure: str | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def compiled(self) -> Callable[..., Any]:
        return torch.compile(self.function)

    def __call__(self, *args: Any) -> Any:
        if Compiled.failure is None:
            try:
                return self.compiled(*args)
            except CompilerError as error:
                Compiled.failure = str(error).strip().split("\n")[0]
                warnings.warn(
                    f"no fast path, so decoding as usual: {Compiled.failure}", stacklevel=2
                )
        return self.function(*args)


def _fused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        return function(*args, **kwargs)
    with _MultiplyAndSum():
        return function(*args, **kwargs)


@Compiled
def _decoder_step(
    decoder: nn.Module, ids: Tensor, positions: Tensor | None, cache: DynamicCache
) -> Any:
    return _fused(decoder, input_ids=ids, position_ids=positions, cache=cache, use_cache=True)


@Compiled
def _head_step(head: nn.Module, hidden: Tensor) -> Tensor:
    return _fused(head, hidden)


def _is_single(tensor: Tensor | None, trailing: int) -> bool:
    """One token on a CPU, with no gradient wanted."""
    if tensor is None or torch.is_grad_enabled() or not tensor.is_cpu:
        return False
    return tensor.shape[: tensor.ndim - trailing].numel() == 1


class _StandIn(nn.Module):
    """Answers for a module in everything but its forward."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        stock = super().__getattr__("stock")
        return stock if name == "stock" else getattr(stock, name)


class _FastDecoder(_StandIn):
    def forward(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        cache: Any = kwargs.get("cache")
        mask = kwargs.get("attention_mask")
        if (
            _is_single(input_ids, 0)
            and type(cache) is DynamicCache
            and cache.get_seq_length() >= _SHORTEST_CACHE
            and (mask is None or (mask.ndim == 2 and mask.all()))
            and not (kwargs.get("output_hidden_states") or kwargs.get("output_attentions"))
        ):
            # The backbone's layers alone, so that one graph serves it with or without an editor.
            own = copy.copy(cache)
            own.layers = cache.layers[: self.config.num_hidden_layers]
            for layer in own.layers:
                layer.keys, layer.values = (
                    of_any_length(t.contiguous(), 2) for t in (layer.keys, layer.values)
                )
            ids, positions = (_plain(t) for t in (input_ids, kwargs.get("position_ids")))
            decoded = _decoder_step(self.stock, ids, positions, own)
            decoded.cache = cache
            return decoded
        return self.stock(input_ids=input_ids, **kwargs)


class _FastHead(_StandIn):
    def forward(self, hidden: Tensor) -> Tensor:
        return (
            _head_step(self.stock, _plain(hidden)) if _is_single(hidden, 1) else self.stock(hidden)
        )


def _plain(tensor: Tensor | None) -> Any:
    """A slice keeps its parent's strides, and the compiler would tell those apart."""
    return None if tensor is None else tensor.flatten().clone().view(tensor.shape)


def fast_backbone(lm: PreTrainedModel) -> PreTrainedModel:
    """A model that shares the weights of `lm`, and decodes single tokens by the compiled step."""
    fast = with_submodule(lm, lm.base_model_prefix, _FastDecoder(decoder_of(lm)))
    for name, child in lm.named_children():
        if child is lm.get_output_embeddings():
            fast = with_submodule(fast, name, _FastHead(child))
    return fast


@Compiled
def _begin(editor: Editor, noted: Tensor, token: Tensor, hidden: Tensor) -> Any:
    return _fused(Stepper().begin, editor, noted, token, hidden)


@Compiled
def _value_route(router: Router, workspace: Workspace, step: Any, budget: Any) -> Route:
    return _fused(router.route, replace(workspace, step=step), budget)


@Compiled
def _act(editor: Editor, workspace: Workspace, step: Any, sight: Sight, pair: Any) -> Any:
    after = _fused(editor.act, replace(workspace, step=step), sight, *pair).workspace
    return after.slots, after.total, after.last_edit


@Compiled
def _read_out(editor: Editor, hidden: Tensor, total: Tensor) -> Tensor:
    return (hidden + _fused(editor.shift, total)).to(hidden.dtype)


class FastStepper(Stepper):
    def __init__(self) -> None:
        self.numbers = [torch.tensor([n]) for n in range(MAX_BUDGET + 1)]  # data, not constants

    def think(
        self, layer: MemoryLayer, token: Tensor, hidden: Tensor, router: Router, budget: int
    ) -> tuple[Tensor, int]:
        think = super().think if _is_single(hidden, 1) else Stepper().think
        return think(layer, token, _plain(hidden), router, budget)

    def begin(
        self, editor: Editor, noted: Tensor, token: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Workspace, Sight]:
        noted, workspace, sight = _begin(
            editor, of_any_length(noted.contiguous(), 1), token, hidden
        )
        for tensor in (sight.keys, sight.notes, sight.unit_notes, sight.distance, sight.visible):
            of_any_length(tensor, 1)
        return noted, workspace, sight

    def route(self, router: Router, workspace: Workspace, budget: int) -> Route:
        if type(router) is not ValueRouter:  # the others are a call or two, or someone else's code
            return router.route(workspace, budget)
        return _value_route(router, workspace, self.numbers[workspace.step], self.numbers[budget])

    def act(
        self, editor: Editor, workspace: Workspace, sight: Sight, source: Tensor, target: Tensor
    ) -> Workspace:
        step = self.numbers[workspace.step]
        slots, total, edit = _act(editor, workspace, step, sight, (source, target))
        return replace(workspace, step=workspace.step + 1, slots=slots, total=total, last_edit=edit)

    def read_out(self, editor: Editor, workspace: Workspace) -> Tensor:
        if workspace.step == 0:
            return workspace.hidden
        return _read_out(editor, workspace.hidden, workspace.total)
