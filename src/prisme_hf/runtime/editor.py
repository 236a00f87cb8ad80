"""Thinking through an editor's graphs, on a memory that grows in place."""

import logging
import os
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..model import routers
from ..model.memory import PADDING, Memory, has_gaps
from ..model.private import has_hooks
from ..model.thinking import Editor
from . import store
from .sessions import (
    LEAST_POSITIONS,
    ROUTER_SETTINGS,
    Arrays,
    arrays_of,
    is_plain_inference,
    reason_of,
    session_of,
)

logger = logging.getLogger(__name__)

ROUTERS = [routers.Router, routers.FixedRouter, routers.RandomRouter]
ROUTERS += [routers.ValueRouter, routers.ValueStopRouter]
LEAST_WIDTH = 256  # a narrower backbone is a toy, on which a graph would never repay its making
_MOST_TEXTS = 4  # a graph takes one at a time, so PyTorch is quicker on more
_OTHER_SETTINGS = {"budget", "router", "entropy_threshold", "norm_threshold", "training_budgets"}
_OTHER_SETTINGS |= ROUTER_SETTINGS.keys()
_SPARE_POSITIONS = 128

_SESSIONS: dict[Path, Any] = {}  # None for a graph that could not be made
_KNOWN: "weakref.WeakKeyDictionary[Editor, tuple[Any, EditorGraphs]]" = weakref.WeakKeyDictionary()


def is_traceable(editor: Editor, head_weight: Tensor) -> bool:
    """In float32 on a CPU, and with no hook, replaced layer or patched method."""
    modules = list(editor.modules())
    members = (vars(owner).values() for owner in (*modules, *set(map(type, modules))))
    homes = {each.__module__ for each in chain(*members) if type(each) is FunctionType}
    homes |= {type(module).__module__ for module in modules}
    return (
        editor.settings.prisme_format >= 3
        and all(home.startswith(("prisme_hf.model.", "torch.nn.")) for home in homes)
        and not any(map(has_hooks, modules))
        and all(
            type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == torch.float32
            for each in (head_weight, *editor.parameters())
        )
    )


class EditorGraphs:
    """The graphs of editors of one shape, and this editor's weights, which are not copied."""

    def __init__(self, editor: Editor, head_weight: Tensor) -> None:
        self.editor = weakref.ref(editor)
        self.head_weight = head_weight
        self.weights = arrays_of(editor) | {"head_weight": head_weight.numpy(force=True)}
        shapes = [(name, weight.shape, weight.dtype.char) for name, weight in self.weights.items()]
        self.path = store.path_of(_traced_settings(editor), shapes)
        self._runners: dict[Any, Any] = {}

    @classmethod
    def of(cls, editor: Editor, head_weight: Tensor) -> "EditorGraphs":
        """The same as last time, unless a weight has moved or a setting has changed."""
        tensors = (head_weight, *editor.parameters(), *editor.buffers())
        state = _traced_settings(editor), [(each.data_ptr(), each.shape) for each in tensors]
        if editor not in _KNOWN or _KNOWN[editor][0] != state:
            _KNOWN[editor] = state, cls(editor, head_weight)
        return _KNOWN[editor][1]

    def graph(self, router: type[routers.Router] | None) -> bytes:
        """The one that thinks with this router, or else the one that reads."""

        def make() -> bytes:
            from .editor_graphs import read_graph, think_graph

            editor = self.editor()
            assert editor
            if router:
                return think_graph(editor, self.head_weight, router, self.path)
            logger.info("Tracing the editor for ONNX Runtime. It takes about half a minute, once.")
            return read_graph(editor, self.head_weight)

        return store.load_or_make(self._path_of(router), make)

    def runner(self, router: type[routers.Router] | None, may_trace: bool) -> Any:
        """A function from inputs to outputs; None if the graph is not at hand."""
        if router not in self._runners and (session := self._session(router, may_trace)):
            self._runners[router] = _bound(session, self.weights)
        return self._runners.get(router)

    def _session(self, router: type[routers.Router] | None, may_trace: bool) -> Any:
        path = self._path_of(router)
        if path not in _SESSIONS and (may_trace or store.load(path)):
            try:
                _SESSIONS[path] = session_of(self.graph(router))
            except Exception as error:  # tracing runs through many libraries
                _SESSIONS[path] = None
                logger.warning("the editor thinks in PyTorch: %s", reason_of(error))
        return _SESSIONS.get(path)

    def _path_of(self, router: type[routers.Router] | None) -> Path:
        return self.path.with_suffix(f".{router.__name__ if router else 'read'}")


def _traced_settings(editor: Editor) -> dict[str, Any]:
    settings = editor.settings.editor_settings()
    return {name: settings[name] for name in settings if name not in _OTHER_SETTINGS}


def _bound(session: Any, weights: Arrays) -> Callable[[Arrays], list[NDArray[Any]]]:
    names = [each.name for each in session.get_inputs()]
    own = {name: weights[name] for name in names if name in weights}
    others = [name for name in names if name not in weights]
    return lambda given: session.run(None, own | {name: given[name] for name in others})


class GraphMemory:
    """An editor's memory of some texts, as `EditorCache` holds it while tokens come one by one."""

    def __init__(self, graphs: EditorGraphs, memory: Memory, may_trace: bool) -> None:
        self.graphs = graphs
        self.may_trace = may_trace
        self.memory_type = type(memory)
        self.parts = {f"memory.{n}": part.numpy(force=True) for n, part in vars(memory).items()}
        self.begin = 0  # the positions of `parts` that the memory has
        self.end = memory.length
        self._make_room(LEAST_POSITIONS)
        self.firsts = (self.parts["memory.position_ids"] != PADDING).argmax(1).tolist()

    @classmethod
    def of(
        cls, editor: Editor, head_weight: Tensor, memory: Memory, may_trace: bool
    ) -> Self | None:
        """None where PyTorch has to run the equations."""
        is_wanted = head_weight.shape[1] >= LEAST_WIDTH and not os.environ.get("PRISME_NO_GRAPHS")
        is_wanted = is_wanted and len(memory.position_ids) <= _MOST_TEXTS
        if not (is_wanted and is_plain_inference() and is_traceable(editor, head_weight)):
            return None
        graphs = EditorGraphs.of(editor, head_weight)
        if has_gaps(memory.position_ids) or not graphs.runner(None, may_trace):
            return None
        return cls(graphs, memory, may_trace)

    def serves(self, editor: Editor) -> bool:
        return editor is self.graphs.editor() and is_plain_inference()

    def memory(self) -> Memory:
        own = slice(self.begin, self.end)
        return self.memory_type(*(torch.from_numpy(part[:, own]) for part in self.parts.values()))

    def add(self, ids: Tensor, features: Tensor) -> None:
        """One real token for each text."""
        if self.end == self.parts["memory.position_ids"].shape[1]:
            self._make_room(0)
        read = self.graphs.runner(None, self.may_trace)
        for sequence, (token, states) in enumerate(
            zip(ids.numpy(), features.numpy(force=True), strict=True)
        ):
            tail = self._text(sequence, self.end)  # reading looks back only a few tokens
            new = read(tail | {"ids": token[None], "features": states[None]})
            for part, entry in zip(self.parts.values(), new, strict=True):
                part[sequence, self.end] = entry[0, 0]
        self.end += 1

    def think(
        self, sequences: Sequence[int], hidden: Tensor, router: Any, budget: int, is_gated: bool
    ) -> tuple[Tensor, Tensor] | None:
        """As `EditorCache.think`; None if this router has no graph."""
        is_traced = type(router) in ROUTERS and getattr(router, "seeds", None) is None
        if not (is_traced and (think := self.graphs.runner(type(router), self.may_trace))):
            return None
        dial = {
            n: np.array(getattr(router.settings, n), kind) for n, kind in ROUTER_SETTINGS.items()
        }
        dial |= {"budget": np.array(budget, np.int64), "is_gated": np.array(is_gated)}
        states = zip(sequences, hidden.numpy(force=True), strict=True)
        texts = (
            self._text(sequence, self.firsts[sequence]) | {"hidden": state}
            for sequence, state in states
        )
        thoughts = [think(text | dial) for text in texts]
        edited, actions = (torch.from_numpy(np.stack(each)) for each in zip(*thoughts, strict=True))
        return edited, actions[:, None]

    def _text(self, sequence: int, first: int) -> Arrays:
        positions = slice(min(first, self.end - LEAST_POSITIONS), self.end)
        return {name: part[sequence, None, positions] for name, part in self.parts.items()}

    def _make_room(self, before: int) -> None:
        """In new arrays, so that no tensor of anyone else's is written."""
        size = before + self.end + max(_SPARE_POSITIONS, self.end // 4)
        for name, part in self.parts.items():
            self.parts[name] = longer = np.zeros((len(part), size, *part.shape[2:]), part.dtype)
            longer[:, before : before + self.end] = part[:, : self.end]
        self.parts["memory.position_ids"][:, :before] = PADDING
        self.begin += before
        self.end += before
