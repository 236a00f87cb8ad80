"""The least that a token's thinking could cost, counted from what the editor's modules do."""

from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from .turns import Decoder, take_turns

_SIDE = 1024  # of the matrices whose product shows the machine's best rate


def floor_of(ours: Decoder, bare: Decoder, token: Tensor, seconds: float) -> dict[str, float]:
    """As ratios to the backbone, whose token takes `seconds`.

    A backbone at batch 1 is bound by reading its weights and its cache, so the editor's weights add
    at least their share of those bytes. Its products with them add at least their time at the
    machine's best rate. The two could overlap, so the floor is the larger. Links between columns
    and the glance's attention are left out.
    """
    with _WeightsRead(ours.model.editor) as read:
        extra = _operations(ours, token)
    if not read.sizes and ours.keywords["budget"]:
        raise SystemExit("the editor's equations did not run, so they cannot be counted")
    operations = _operations(bare, token)
    extra -= operations
    cached = (states for layer in bare.cache.layers for states in (layer.keys, layer.values))
    size = sum(tensor.nbytes for tensor in chain(bare.model.parameters(), cached))
    weights = 1 + sum(read.sizes.values()) / size
    floor = max(weights, 1 + extra / _best_rate() / seconds)
    return {"weights": weights, "arithmetic": 1 + extra / operations, "floor": floor}


@torch.enable_grad()  # so that the plain equations run, into which PyTorch can see
def _operations(decoder: Decoder, token: Tensor) -> int:
    """Of one more token's products with weights, which are those that are not batched."""
    with torch.no_grad():
        decoder = decoder.fork()
    with FlopCounterMode(display=False) as counter:
        decoder.read(token)
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(product, 0) for product in (torch.ops.aten.mm, torch.ops.aten.addmm))


@cache
def _best_rate() -> float:
    """Operations a second."""
    matrix = torch.randn(_SIDE, _SIDE)
    (seconds,) = take_turns({"product": lambda: matrix @ matrix}, 10).values()
    return 2 * _SIDE**3 / seconds.min()


class _WeightsRead(TorchFunctionMode):
    """The bytes of each of a module's weights that some operation takes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        tensors = chain(module.parameters(), module.buffers())
        self.weights = {id(each): each.nbytes for each in tensors if each.is_floating_point()}
        self.sizes: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):  # and not a weight's shape, say
            listed = (arg if isinstance(arg, list | tuple) else [arg] for arg in args)
            for key in self.weights.keys() & map(id, chain.from_iterable(listed)):
                self.sizes[key] = self.weights[key]
        return result
