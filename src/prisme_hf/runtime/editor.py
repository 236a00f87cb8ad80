"""Thinking through an editor's graphs, on a memory that grows in place."""

import logging
import os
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
from ..terminal import say
from . import store
from .sessions import (
    DIAL_SETTINGS,
    LEAST_COLUMNS,
    Arrays,
    arrays_of,
    is_plain_inference,
    reason_of,
    session_of,
)

ROUTERS = [routers.Router, routers.FixedRouter, routers.RandomRouter]
ROUTERS += [routers.ValueRouter, routers.ValueStopRouter]
LEAST_WIDTH = 256  # a narrower backbone is a toy, on which a graph would never repay its making
_MOST_TEXTS = 8  # a graph takes one at a time, so PyTorch is quicker on more
_OTHER_SETTINGS = {"budget", "router", "entropy_threshold", "norm_threshold", "training_budgets"}
_SPARE_COLUMNS = 128

_LOG = logging.getLogger(__name__)
_SESSIONS: dict[Path, Any] = {}  # None for a graph that could not be made


def is_traceable(editor: Editor, head_rows: Tensor) -> bool:
    """In float32 on a CPU, and with no hook, replaced layer or patched method."""
    tensors = (head_rows, *editor.parameters())
    return (
        editor.settings.prisme_format >= 3
        and all(type(t) in (Tensor, nn.Parameter) and t.is_cpu for t in tensors)
        and all(tensor.dtype == torch.float32 for tensor in tensors)
        and all(map(_is_as_shipped, editor.modules()))
    )


def _is_as_shipped(module: nn.Module) -> bool:
    members = chain(vars(module).values(), vars(type(module)).values())
    homes = {type(module).__module__, *(m.__module__ for m in members if type(m) is FunctionType)}
    is_ours = all(home.startswith(("prisme_hf.model.", "torch.nn.")) for home in homes)
    return is_ours and not has_hooks(module)


class EditorGraphs:
    """The graphs of editors of one shape, and this editor's weights, which are not copied."""

    def __init__(self, editor: Editor, head_rows: Tensor) -> None:
        self.editor = editor
        self.head_rows = head_rows
        self.weights = arrays_of(editor) | {"head_rows": head_rows.numpy(force=True)}
        settings = editor.settings.editor_settings()
        baked = [(n, settings[n]) for n in settings if n not in {*DIAL_SETTINGS, *_OTHER_SETTINGS}]
        self.path = store.path_of(baked, [(n, w.shape, w.dtype) for n, w in self.weights.items()])
        self._runners: dict[Any, Any] = {}

    def graph(self, router: type[routers.Router] | None) -> bytes:
        """The one that thinks with this router, or else the one that reads."""

        def make() -> bytes:
            from .editor_graphs import read_graph, think_graph

            if router:
                return think_graph(self.editor, self.head_rows, router, self.path)
            say("Tracing the editor for ONNX Runtime. It takes about half a minute, once.")
            return read_graph(self.editor, self.head_rows)

        return store.load_or_make(self._path_of(router), make)

    def runner(self, router: type[routers.Router] | None, may_trace: bool) -> Any:
        """A function from inputs to outputs; None if the graph is not at hand."""
        if router not in self._runners:
            session = self._session(router, may_trace)
            self._runners[router] = session and _bound(session, self.weights)
        return self._runners[router]

    def _session(self, router: type[routers.Router] | None, may_trace: bool) -> Any:
        path = self._path_of(router)
        if path not in _SESSIONS and (may_trace or store.load(path)):
            try:
                _SESSIONS[path] = session_of(self.graph(router))
            except Exception as error:  # tracing runs through many libraries
                _SESSIONS[path] = None
                _LOG.warning("the editor thinks in PyTorch: %s", reason_of(error))
        return _SESSIONS.get(path)

    def _path_of(self, router: type[routers.Router] | None) -> Path:
        return self.path.with_suffix(f".{router.__name__ if router else 'read'}")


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
        self.begin = 0  # the columns of `parts` that the memory has
        self.end = memory.length
        self._make_room(LEAST_COLUMNS)
        self.firsts = (self.parts["memory.positions"] != PADDING).argmax(1).tolist()

    @classmethod
    def of(cls, editor: Editor, head_rows: Tensor, memory: Memory, may_trace: bool) -> Self | None:
        """None where PyTorch has to run the equations."""
        is_wanted = head_rows.shape[1] >= LEAST_WIDTH and not os.environ.get("PRISME_NO_GRAPHS")
        is_wanted = is_wanted and len(memory.positions) <= _MOST_TEXTS
        if not (is_wanted and is_plain_inference() and is_traceable(editor, head_rows)):
            return None
        graphs = EditorGraphs(editor, head_rows)
        if has_gaps(memory.positions) or not graphs.runner(None, may_trace):
            return None
        return cls(graphs, memory, may_trace)

    def serves(self, editor: Editor) -> bool:
        return editor is self.graphs.editor and is_plain_inference()

    def memory(self) -> Memory:
        own = slice(self.begin, self.end)
        return self.memory_type(*(torch.from_numpy(part[:, own]) for part in self.parts.values()))

    def add(self, ids: Tensor, features: Tensor) -> None:
        """One real token for each text."""
        if self.end == self.parts["memory.positions"].shape[1]:
            self._make_room(0)
        read = self.graphs.runner(None, self.may_trace)
        for row, (token, states) in enumerate(
            zip(ids.numpy(), features.numpy(force=True), strict=True)
        ):
            new = read(self._text(row) | {"ids": token[None], "features": states[None]})
            for part, column in zip(self.parts.values(), new, strict=True):
                part[row, self.end] = column[0, 0]
        self.end += 1

    def think(
        self, rows: Sequence[int], hidden: Tensor, router: Any, budget: int, is_gated: bool
    ) -> tuple[Tensor, Tensor] | None:
        """As `EditorCache.think`; None if this router has no graph."""
        is_traced = type(router) in ROUTERS and getattr(router, "seeds", None) is None
        if not (is_traced and (think := self.graphs.runner(type(router), self.may_trace))):
            return None
        dial = {n: np.array(getattr(router.settings, n), kind) for n, kind in DIAL_SETTINGS.items()}
        dial |= {"budget": np.array(budget, np.int64), "is_gated": np.array(is_gated)}
        states = zip(rows, hidden.numpy(force=True), strict=True)
        thoughts = [think(self._text(row) | dial | {"hidden": state}) for row, state in states]
        edited, actions = (torch.from_numpy(np.stack(each)) for each in zip(*thoughts, strict=True))
        return edited, actions[:, None]

    def _text(self, row: int) -> Arrays:
        columns = slice(min(self.firsts[row], self.end - LEAST_COLUMNS), self.end)
        return {name: part[row, None, columns] for name, part in self.parts.items()}

    def _make_room(self, before: int) -> None:
        """In new arrays, so that no tensor of anyone else's is written."""
        size = before + self.end + max(_SPARE_COLUMNS, self.end // 4)
        for name, part in self.parts.items():
            self.parts[name] = longer = np.zeros((len(part), size, *part.shape[2:]), part.dtype)
            longer[:, before : before + self.end] = part[:, : self.end]
        self.parts["memory.positions"][:, :before] = PADDING
        self.begin += before
        self.end += before
