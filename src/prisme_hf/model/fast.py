"""The fast path: the same model, with its one-token step compiled.

On a CPU there are three graphs: the decoder, all of a token's thinking, and the head. Lengths are
symbolic and the budget is data, so they serve all prompts and budgets. On a GPU `generate` gets a
static cache, for which transformers itself compiles the step into a CUDA graph.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from .backbone import decoder_name, decoder_of
from .compiling import Compiled, fused
from .gate import SHUT_BELOW
from .int8 import in_int8
from .private import of_any_length, with_submodule
from .routers import Router, ValueRouter
from .settings import MAX_BUDGET
from .static import for_step
from .stepping import Step, StepOutput, noted, think_step
from .versions import CACHE

Written = tuple[Tensor, Tensor, Tensor, Tensor]  # a workspace's slots, total, last edit and marks

# A shorter cache takes the stock path, since it would need a graph of its own.
_SHORTEST_CACHE = 2
_COMPILED_ROUTERS = (Router, ValueRouter)
_BUDGETS = [torch.tensor([budget], device="cpu") for budget in range(MAX_BUDGET + 1)]


def fast_backbone(lm: PreTrainedModel, int8: bool = False) -> PreTrainedModel:
    """A model that shares the weights of `lm`, and decodes single tokens by the compiled step."""
    if int8 and any(not weight.is_cpu for weight in lm.parameters()):
        raise ValueError("the int8 fast path needs the whole backbone on a CPU")
    fast = with_submodule(lm, decoder_name(lm), _FastDecoder(decoder_of(lm), int8))
    for name, child in lm.named_children():
        if child is lm.get_output_embeddings():
            fast = with_submodule(fast, name, _FastHead(child, int8))
    return fast


def think_fast(router: Router, budget: int, step: Step) -> StepOutput:
    """`think_step` as one compiled call, for the routers that never branch in Python."""
    if type(router) not in _COMPILED_ROUTERS or not step.features.is_cpu:
        return think_step(router, budget, step)
    past = step.past.map(lambda part: of_any_length(part.contiguous(), 1))
    step = Step(past, step.head_rows, _plain(step.ids), _plain(step.features))
    return _think_step(router, _BUDGETS[budget], step)


@Compiled
def _think_step(router: Router, budget: Any, step: Step) -> StepOutput:
    if not torch.compiler.is_compiling():
        return think_step(router, int(budget), step)
    editor = router.editor
    memory, row, column = fused(noted, editor, step)
    start = fused(editor.begin, memory, row, column, step.features[0, :, -1])
    # Cloned, like some of what the loop carries, since no two of its inputs may share memory.
    fixed = fused(editor.fixed_terms, memory, start)
    fixed = type(fixed)(*[part.clone() for part in fixed])
    budget = budget * (start.relevance > SHUT_BELOW)

    # The loop carries (actions taken, what they wrote, the next route).
    def decide(taken: Tensor, written: Written) -> tuple[Tensor, ...]:
        workspace = start.at(taken.clamp(max=MAX_BUDGET - 1), *written)  # 8 is never acted on
        source, target, acts = fused(router.route, workspace, budget)
        acts = taken < budget if acts is None else acts & (taken < budget)
        return acts[0].clone(), source.clone(), target.clone()

    def act(taken: Tensor, written: Written, _: Tensor, source: Tensor, target: Tensor) -> Any:
        after = fused(editor.act, start.at(taken, *written), fixed, source, target).workspace
        written = (after.slots.clone(), after.total, after.last_edit, after.marks)
        return taken + 1, written, *decide(taken + 1, written)

    written = (start.slots, start.total, start.last_edit, fixed.first.clone())
    first = torch.zeros_like(budget), written
    taken, (_, total, *_), *_ = torch.while_loop(
        lambda _taken, _written, acts, *_: acts.clone(), act, (*first, *decide(*first))
    )
    edited = fused(editor.edited, start, total)
    return StepOutput(memory, edited.where(taken > 0, start.hidden), taken[None])


@Compiled
def _decoder_step(
    decoder: nn.Module, ids: Tensor, positions: Tensor | None, cache: DynamicCache, layers: Any
) -> Any:
    inputs = {"input_ids": ids, "position_ids": positions, "output_hidden_states": layers}
    return fused(decoder, **inputs, **{CACHE: cache}, use_cache=True)


@Compiled
def _head_step(head: nn.Module, hidden: Tensor) -> Tensor:
    return fused(head, hidden)


class _StandIn(nn.Module):
    """Answers for a module in everything but its forward."""

    def __init__(self, stock: nn.Module, int8: bool) -> None:
        super().__init__()
        self.stock = stock
        self.compilable = (in_int8(stock) if int8 else stock,)  # in a tuple, so as not to be saved

    def stepper(self) -> nn.Module:
        """Rounded weights are slower than any, unless they are compiled."""
        return self.stock if Compiled.failure else self.compilable[0]

    def __getattr__(self, name: str) -> Any:
        stock = super().__getattr__("stock")
        return stock if name == "stock" else getattr(stock, name)


class _FastDecoder(_StandIn):
    def forward(self, input_ids: Tensor | None = None, **kwargs: Any) -> Any:
        cache: Any = kwargs.get(CACHE)
        mask = kwargs.get("attention_mask")
        if (
            _is_single(input_ids, 0)
            and type(cache) is DynamicCache
            and not any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in cache.layers)
            and cache.get_seq_length() >= _SHORTEST_CACHE
            and (mask is None or (mask.ndim == 2 and mask.all()))
            and not kwargs.get("output_attentions")
        ):
            # The backbone's layers alone, so that the graph does not depend on the editor's.
            own = copy.copy(cache)
            depth = self.config.get_text_config().num_hidden_layers
            own.layers = [for_step(each) for each in cache.layers[:depth]]
            ids, positions = (_plain(t) for t in (input_ids, kwargs.get("position_ids")))
            layers = kwargs.get("output_hidden_states")
            decoded = _decoder_step(self.stepper(), ids, positions, own, layers)
            decoded[CACHE] = cache
            return decoded
        return self.stock(input_ids=input_ids, **kwargs)


class _FastHead(_StandIn):
    def forward(self, hidden: Tensor) -> Tensor:
        if _is_single(hidden, 1):
            return _head_step(self.stepper(), _plain(hidden))
        return self.stock(hidden)


def _is_single(tensor: Tensor | None, trailing: int) -> bool:
    """One token on a CPU, with no gradient wanted."""
    if tensor is None or torch.is_grad_enabled() or not tensor.is_cpu:
        return False
    return tensor.shape[: tensor.ndim - trailing].numel() == 1


def _plain(tensor: Tensor | None) -> Any:
    """A slice keeps its parent's strides, and the compiler would tell those apart."""
    return None if tensor is None else tensor.flatten().clone().view(tensor.shape)
