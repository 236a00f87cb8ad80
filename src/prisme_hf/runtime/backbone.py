"""The fast path: the same model, whose generated tokens go through ONNX Runtime.

Prompts are read by PyTorch, which is as quick on them. Both use a stock transformers cache, so the
engine and `generate` cannot tell which of the two they call.
"""

import inspect
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..model.backbone import Decoded, decoder_name, decoder_of
from ..model.errors import UnsupportedError
from ..model.private import version_of, with_submodule
from ..model.versions import CACHE
from . import store
from .sessions import arrays_of, is_plain_inference, reason_of
from .weights import session_with

logger = logging.getLogger(__name__)

_SPARE_POSITIONS = 128
_SAMPLED_WEIGHTS = 8  # of each tensor, to notice a change that PyTorch does not count
_TOLERANCE = 1e-3  # of a state's length
_STEP_OPTIONS = {"attention_mask", "position_ids", "use_cache", "output_hidden_states"}
_STEP_OPTIONS |= {"return_dict", CACHE}


def fast_backbone(lm: PreTrainedModel, int8: bool = False) -> PreTrainedModel:
    """A model that shares the weights of `lm`. Its graphs are made when it first reads a prompt."""
    if int8 and any(not weight.is_cpu for weight in lm.parameters()):
        raise UnsupportedError("the int8 fast path needs the whole backbone on a CPU")
    sessions = Sessions(lm, int8)
    fast = with_submodule(lm, decoder_name(lm), FastDecoder(decoder_of(lm), sessions))
    for name, child in lm.named_children():
        if child is lm.get_output_embeddings():
            fast = with_submodule(fast, name, _FastHead(child, sessions))
    return fast


def has_graphs(fast: PreTrainedModel) -> bool:
    """Make those of a `fast_backbone` now. If it can have none, that is logged with the reason."""
    return decoder_of(fast).sessions.refresh()  # type: ignore[union-attr, operator]


def cache_shape(lm: PreTrainedModel) -> tuple[int, int, int]:
    """Its layers, and their heads and head size. Raises if the model cannot have a graph."""
    if any(not weight.is_cpu or weight.dtype != torch.float32 for weight in lm.parameters()):
        raise ValueError("it needs float32 weights on a CPU")
    if not lm.is_backend_compatible():
        raise ValueError("its attention does not go through transformers' interface")
    layers = decoder_of(lm)(input_ids=torch.ones(1, 2).long(), use_cache=True)[CACHE].layers
    if not all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise ValueError("it has recurrent layers")
    shapes = {part.shape[1::2] for layer in layers for part in (layer.keys, layer.values)}
    if len(shapes) > 1:
        raise ValueError("its layers' keys and values differ in shape")
    heads, size = shapes.pop()
    return len(layers), heads, size


def stored_decoder_graph(lm: PreTrainedModel) -> bytes:
    """It is held to the model's own output before it is stored."""

    def make() -> bytes:
        from .backbone_graphs import decoder_graph

        shape = cache_shape(lm)
        logger.info("Tracing the backbone for ONNX Runtime. It takes a few seconds a layer, once.")
        graph = decoder_graph(lm, shape)
        _require_same_output(lm, session_with(graph, arrays_of(decoder_of(lm)), False))
        return graph

    return store.load_or_make(_path_of(decoder_of(lm), lm.config), make)


def _path_of(module: nn.Module, config: Any = None) -> Path:
    files = {Path(inspect.getfile(type(part))) for part in module.modules()}
    settings = config and {k: v for k, v in config.to_dict().items() if k != "_name_or_path"}
    shapes = [(name, weight.shape, weight.dtype) for name, weight in module.state_dict().items()]
    return store.path_of(repr(module), shapes, settings, sorted(map(Path.read_bytes, files)))


def _require_same_output(lm: PreTrainedModel, session: Any) -> None:
    ids = torch.arange(2, 14).view(2, 6)
    mask = (ids > 3).long()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
    expected = decoder_of(lm)(**inputs)
    cache = DynamicCache(config=lm.config)
    decoder_of(lm)(**{name: part[:, :-1] for name, part in inputs.items()}, **{CACHE: cache})
    found = _Buffer(session, cache).step(ids[:, -1:], positions[:, -1:], mask)[-1]
    wanted = expected.last_hidden_state[:, -1:]
    if not (found - wanted).norm() < _TOLERANCE * wanted.norm():
        raise ValueError("its graph gives other states than it does")


class Sessions:
    """The decoder's graph and the head's, with a copy of the weights as they were last seen."""

    def __init__(self, lm: PreTrainedModel, int8: bool) -> None:
        self.lm = lm
        self.int8 = int8
        self.decoder: Any = None
        self.head: Any = None
        self.seen: Any = None

    @torch.no_grad()
    def refresh(self) -> bool:
        """Follow any change to the weights. Returns whether there are graphs."""
        seen = [_fingerprint(weight) for weight in self.lm.parameters()]
        if seen != self.seen:
            self.seen = seen
            self.decoder = self.head = None
            try:
                self._open()
            except Exception as error:  # tracing runs through many libraries
                name = type(self.lm).__name__
                logger.warning("%s has no fast path, and runs as usual: %s", name, reason_of(error))
        return self.decoder is not None

    def _open(self) -> None:
        def make() -> bytes:
            from .backbone_graphs import product_graph

            return product_graph(head)

        head = self.lm.get_output_embeddings()
        graph = stored_decoder_graph(self.lm)
        self.decoder = session_with(graph, arrays_of(decoder_of(self.lm)), self.int8, input_ids=1)
        if type(head) is nn.Linear:
            graph = store.load_or_make(_path_of(head), make)
            self.head = session_with(graph, arrays_of(head), self.int8)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.lm, self.int8)


def _fingerprint(weight: Tensor) -> Any:
    if weight.is_meta:
        return None
    sample = weight.flatten()[:: 1 + weight.numel() // _SAMPLED_WEIGHTS]
    return weight.data_ptr(), version_of(weight), str(sample.tolist())


class _Buffer:
    """All layers' keys and values, with room to spare. The cache's layers hold views of it."""

    def __init__(self, session: Any, cache: DynamicCache) -> None:
        self.session = session
        self.length = int(cache.get_seq_length())
        depth = (len(session.get_outputs()) - 1) // 2
        parts = [part for layer in cache.layers[:depth] for part in (layer.keys, layer.values)]
        texts, heads, _, size = parts[0].shape
        room = self.length + max(_SPARE_POSITIONS, self.length // 8)
        self.whole = torch.empty(len(parts), texts, heads, room, size)
        self.binding = session.io_binding()
        self.binding.bind_output("new.states")
        for number, (own, part) in enumerate(zip(self.whole, parts, strict=True)):
            start = self.length - part.shape[2]  # a sliding layer has dropped what it cannot see
            own[:, :, :start] = 0
            own[:, :, start : self.length] = part
            place = ("cpu", 0, np.float32, own.shape, own.data_ptr())
            self.binding.bind_input(f"cache.{number}", *place)
            self.binding.bind_output(f"new.cache.{number}", *place)
        self.layers = cache.layers[:depth] = [DynamicLayer() for _ in range(depth)]
        for layer in self.layers:
            layer.lazy_initialization(parts[0], parts[1])
        self.views: Any = ()

    def continues(self, session: Any, cache: DynamicCache) -> bool:
        """Whether nothing else has changed the cache since the last step, and there is room."""
        held = (part for layer in cache.layers for part in (layer.keys, layer.values))
        is_untouched = all(view is part for view, part in zip(self.views, held, strict=False))
        return is_untouched and session is self.session and self.length < self.whole.shape[3]

    def step(self, ids: Tensor, positions: Tensor | None, mask: Tensor | None) -> Tensor:
        """Every layer's states of one more token: [layers + 1, texts, 1, d]."""
        inputs = {
            "input_ids": ids.numpy(),
            "position_ids": self.length if positions is None else positions.numpy(),
            "attention_mask": 1 if mask is None else mask.numpy(),
        }
        for name in (each.name for each in self.session.get_inputs()[:3] if each.name in inputs):
            array = np.empty((len(ids), self.length + 1 if "mask" in name else 1), np.int64)
            array[:] = inputs[name]
            self.binding.bind_cpu_input(name, array)
            inputs[name] = array  # which the binding only borrows
        self.binding.bind_output("new.states")  # or the last step's would be overwritten
        self.session.run_with_iobinding(self.binding)
        self.length += 1
        self.views = self.whole[:, :, :, : self.length].unbind()
        for layer, keys, values in zip(self.layers, self.views[::2], self.views[1::2], strict=True):
            layer.keys = keys
            layer.values = values
        return torch.from_numpy(self.binding.get_outputs()[0].numpy().copy())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a cache gets a buffer of its own, at its next step."""
        return bool, ()


class _StandIn(nn.Module):
    """Answers for a module in everything but its forward."""

    def __init__(self, stock: nn.Module, sessions: Sessions) -> None:
        super().__init__()
        self.stock = stock
        self.sessions = sessions

    def __getattr__(self, name: str) -> Any:
        stock = super().__getattr__("stock")
        return stock if name == "stock" else getattr(stock, name)


class FastDecoder(_StandIn):
    @property
    def keeps_every_position(self) -> bool:
        """Even in sliding layers, which it turns into whole ones."""
        return self.sessions.decoder is not None

    def forward(self, input_ids: Tensor | None = None, **options: Any) -> Any:
        cache: Any = options.get(CACHE)
        mask = options.get("attention_mask")
        positions = options.get("position_ids")
        is_begun = cache is not None and cache.get_seq_length() > 0
        if not (is_begun and self.sessions.seen):
            self.sessions.refresh()
        if not (
            is_begun
            and type(cache) is DynamicCache
            and (session := self.sessions.decoder)
            and input_ids is not None
            and input_ids.shape[1] == 1
            and all(part is None or part.ndim == 2 for part in (mask, positions))
            and all(v is None or v is False or k in _STEP_OPTIONS for k, v in options.items())
            and is_plain_inference()
        ):
            return self.stock(input_ids=input_ids, **options)
        buffer = getattr(cache, "prisme_buffer", None)
        if not (buffer and buffer.continues(session, cache)):
            buffer = cache.prisme_buffer = _Buffer(session, cache)
        states = buffer.step(input_ids, positions, mask).unbind()
        inner = states if options.get("output_hidden_states") else None
        return Decoded(last_hidden_state=states[-1], hidden_states=inner, **{CACHE: cache})


class _FastHead(_StandIn):
    def forward(self, hidden: Tensor) -> Tensor:
        if not (self.sessions.head and hidden.numel() and is_plain_inference()):
            return self.stock(hidden)
        (logits,) = self.sessions.head.run(None, {"hidden": hidden.flatten(0, -2).numpy()})
        return torch.from_numpy(logits).view(*hidden.shape[:-1], -1)
