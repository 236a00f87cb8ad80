"""Compiled graphs on disk, so that a second process neither traces nor compiles.

PyTorch's ordinary cache saves the compiling but not the tracing, which is the slower half of a
restart. Its precompiled functions save both. They keep their guards on shapes, types and settings,
but cannot tell one function from another, so a graph's file is named after what it computes.
"""

import hashlib
import inspect
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import cached_assets_path
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

OPTIONS: dict[str, Any] = {"size_asserts": False}  # the guards have already checked the sizes

_LOG = logging.getLogger(__name__)
# These compare addresses in memory, which mean nothing to another process.
_IDENTITY_GUARDS = {"ID_MATCH", "NN_MODULE", "DICT_VERSION", "WEAKREF_ALIVE"}
_IDENTITY_GUARDS |= {"FUNCTION_MATCH", "CLOSURE_MATCH", "CLASS_MATCH", "MODULE_MATCH"}


def fingerprint(function: Callable[..., Any], module: nn.Module, *sample: Any) -> str:
    """A hash of every operation that the function runs on a sample, and of the code behind it.

    Weights are a graph's inputs, so models that differ only in their values share it.
    """
    with _Recorder() as recorder:
        recorder.lines.append(repr(recorder.described(sample)))
        function(module, *sample)
    versions = (sys.version, torch.__version__, transformers.__version__)
    machine = (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
    modes = (torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu"))
    digest = hashlib.sha256(repr((versions, machine, modes, recorder.lines)).encode())
    classes = {type(part) for part in module.modules()}
    files = {Path(inspect.getfile(kind)) for kind in classes} | {
        *Path(__file__).parent.glob("*.py")
    }
    for source in sorted(file.read_bytes() for file in files):
        digest.update(source)
    return digest.hexdigest()


def loaded(function: Callable[..., Any], name: str, *args: Any) -> Any:
    """The graph that is stored under this name, if there is one and it fits the arguments."""
    try:
        with _path(name).open("rb") as file:
            graph: Any = torch.compiler.load_compiled_function(file, f_globals=function.__globals__)
        return graph if graph.guard_check(*args) else None
    except Exception as error:  # it is absent or damaged, and a pickle can raise anything
        _LOG.info("no stored graph loads: %s", error)
        return None


def compiled_and_stored(function: Callable[..., Any], name: str, *args: Any) -> Any:
    options = OPTIONS | {"guard_filter_fn": _portable}
    compiled: Any = torch.compile(function, fullgraph=True, options=options)
    graph = compiled.aot_compile((args, {}))
    try:
        graph.save_compiled_function(str(_path(name)))  # atomically
    except OSError as error:
        _LOG.warning("the next process will compile the fast path again: %s", error)
    return graph


def _path(name: str) -> Path:
    """In the user's own cache. A graph is a pickle, so none is ever read from a model's folder."""
    return cached_assets_path("prisme-hf", "graphs") / name


def _portable(guards: Sequence[Any]) -> list[bool]:
    """Which guards can be stored. The fingerprint stands in for the others."""
    # A class that was made inside a function cannot be pickled, nor can any guard that reads it.
    local = {guard.name for guard in guards if "<locals>" in type(guard.value).__qualname__}
    return [
        not guard.is_global
        and _IDENTITY_GUARDS.isdisjoint([guard.guard_type, *guard.derived_guard_types])
        and not any(name in guard.name for name in local)
        for guard in guards
    ]


class _Recorder(TorchFunctionMode):
    """Writes down each operation, with its constants and where its tensors came from."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.numbers: dict[Tensor, int] = {}  # a tensor hashes by its identity

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = torch.overrides.resolve_name(func) or func.__name__
        self.lines.append(repr((name, self.described([args, kwargs, result]))))
        return result

    def described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            number = self.numbers.setdefault(value, len(self.numbers))
            return number, value.shape, value.dtype, value.requires_grad
        if isinstance(value, dict):
            return self.described(list(value.items()))
        if isinstance(value, list | tuple):
            return [self.described(part) for part in value]
        if isinstance(value, int | float | str | slice | torch.dtype):
            return value
        return type(value).__name__
