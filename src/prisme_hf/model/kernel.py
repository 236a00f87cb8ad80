"""An editor's weights and memory as the fused kernel takes them, for inference on a CPU."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from numba import config
from numba.core import event
from torch import Tensor, nn
from torch.nn import functional as F

from . import fused
from .controller import MarksController
from .editor import LABEL_TOKENS, EditorMemory, Glance, LabelProbe, Marks, MarksEditor
from .features import Features
from .layers import FeedForward
from .private import has_hooks
from .reader import Reader
from .routers import FixedRouter, RandomRouter, Router, ValueRouter, ValueStopRouter
from .settings import EDITOR_KINDS
from .vectors import Array

# How each router picks its pair, and whether the controller stops it. Others run in PyTorch.
_ROUTERS = {
    Router: (fused.UNIFORM, False),
    FixedRouter: (fused.FIXED, False),
    RandomRouter: (fused.RANDOM, False),
    ValueRouter: (fused.VALUE, True),
    ValueStopRouter: (fused.RANDOM, True),
}
_PARTS = {MarksEditor, Reader, Glance, Marks, LabelProbe, MarksController, FeedForward, nn.Linear}
Places = Tensor | Sequence[int]
_SPARE_COLUMNS = 128
_TOKENS_FOR_A_THREAD = 8


class _Notice(event.Listener):
    """Or the first answer would seem to hang."""

    def on_start(self, compiling: event.Event) -> None:
        if compiling.data["dispatcher"] is fused.think:
            logging.getLogger(__name__).warning(
                "Compiling PRISME's kernel for this CPU. It takes about half a minute, once."
            )

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())


class Kernel:
    """An editor with its memory, to which it can add a column at a time, in place."""

    def __init__(self, editor: MarksEditor, memory: EditorMemory) -> None:
        self.weights = _weights(editor)
        self.length = self.noted = memory.length  # later columns have only what the gate reads
        self.arrays = fused.Memory(*(_array(getattr(memory, n)) for n in fused.Memory._fields))

    @staticmethod
    def is_wanted() -> bool:
        """In plain inference."""
        is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        return is_plain and not config.DISABLE_JIT

    @staticmethod
    def serves(editor: MarksEditor) -> bool:
        """With whole float32 weights on the CPU, and no layer that was replaced or has a hook."""
        weight = editor.trust
        return (
            type(weight) is nn.Parameter
            and weight.is_cpu
            and weight.dtype == torch.float32
            and all(type(part) in _PARTS and not has_hooks(part) for part in editor.modules())
        )

    @staticmethod
    def follows(router: Router) -> bool:
        return type(router) in _ROUTERS and getattr(router, "seeds", None) is None

    def memory(self) -> EditorMemory:
        parts = self.arrays._asdict().items()
        return EditorMemory(**{n: torch.from_numpy(part[:, : self.noted]) for n, part in parts})

    def add(self, head_rows: Tensor, ids: Tensor, features: Features) -> bool:
        """One real token for each text. Returns whether any gate is open.

        The column is noted only then, and only if all those before it have been.
        """
        column = self.length
        self.length += 1
        if column == self.arrays.ids.shape[1]:  # always at first, so no one else's is written
            self.arrays = fused.Memory(*map(_with_room, self.arrays))
        arrays = self.arrays
        states = _array(features)[:, 0]
        is_open = fused.open_column(
            self.weights.gate, arrays.positions, arrays.cues, column, states
        )
        if is_open and self.noted == column:
            arrays.ids[:, column] = ids.numpy()[:, 0]
            table = self.weights.reader.spellings
            spellings = fused.spell(
                table, arrays.positions, arrays.ids, arrays.words, column, len(head_rows)
            )
            spelt = F.embedding(torch.from_numpy(spellings), head_rows)
            fused.read(self.weights, arrays, column, states, _array(spelt))
            self.noted += 1
        return is_open

    def think(
        self, rows: Places, columns: Places, hidden: Tensor, router: Router, budget: int
    ) -> tuple[Tensor, Tensor]:
        """As `Editor.think`. The results keep any other dimensions of `hidden`."""
        settings = router.settings
        penalties = float(settings.value_lambda), float(settings.value_kappa)
        dial = fused.Dial(budget, *_ROUTERS[type(router)], *penalties, settings.route_seed)
        edited = _array(hidden).copy()
        actions = np.zeros(edited.shape[:-1], np.int64)
        places = (np.ascontiguousarray(each, np.int64) for each in (rows, columns))
        tokens = (*places, edited.reshape(-1, edited.shape[-1]), actions.reshape(-1))
        spend = partial(fused.think, self.weights, self.arrays, dial)
        if (threads := min(torch.get_num_threads(), len(edited) // _TOKENS_FOR_A_THREAD)) > 1:
            with ThreadPoolExecutor(threads) as pool:  # in several pieces each, as costs vary
                list(pool.map(spend, *(np.array_split(part, 4 * threads) for part in tokens)))
        else:
            spend(*tokens)
        return torch.from_numpy(edited).to(hidden.dtype), torch.from_numpy(actions)


def _array(tensor: Tensor) -> Array:
    """Without a copy, where that can be."""
    if tensor.dtype in (torch.bfloat16, torch.float16, torch.float64):
        tensor = tensor.float()
    return np.ascontiguousarray(tensor.numpy(force=True))


def _with_room(part: Array) -> Array:
    rows, columns, *rest = part.shape
    longer = np.empty((rows, columns + max(_SPARE_COLUMNS, columns // 4), *rest), part.dtype)
    longer[:, :columns] = part
    return longer


def _weights(editor: MarksEditor) -> fused.Weights:
    reader, marks, probe = editor.reader, editor.marks, editor.probe
    layers = (marks.say, marks.spread, marks.mix, marks.settle, marks.send, marks.cross, marks.join)
    matrices = (*(layer.weight for layer in layers), *marks.update.weight.chunk(2))
    no_probe = fused.Probe(
        np.zeros((0, reader.feature_mean.numel()), np.float32),
        np.zeros(0, np.float32),
        np.zeros((0, LABEL_TOKENS, 2), np.int32),
        np.zeros(2, np.int32),
    )
    return fused.Weights(
        _named(fused.Reader, reader),
        fused.Gate(*map(_part, (reader.feature_mean, reader.feature_scale, editor.relevance))),
        _named(fused.Glance, editor.glance),
        _named(fused.Marks, marks),
        fused.Hop(*map(_array, [*(matrix.T for matrix in matrices), marks.update.bias])),
        _named(fused.Probe, probe) if probe else no_probe,
        _named(fused.Controller, editor.controller),
        _array(editor.trust),
        editor.settings.window,
        EDITOR_KINDS.index(editor.settings.editor),
    )


def _named(kind: Any, module: nn.Module) -> Any:
    return kind(*(_part(getattr(module, name)) for name in kind._fields))


def _part(part: Any) -> Any:
    if isinstance(part, FeedForward):
        return _part(part.expand), _part(part.contract)
    if isinstance(part, nn.Linear):
        weight = _array(part.weight)
        return weight if part.bias is None else (weight, _array(part.bias))
    return _array(part)
