"""From a PyTorch function to an ONNX graph whose weights are among its inputs."""

import logging
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import redirect_stderr
from io import StringIO
from itertools import accumulate, chain
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset23 as op
from torch import Tensor, nn

from .sessions import LEAST_POSITIONS

OPSET = 23
_ONE_AT_A_TIME = threading.Lock()

Tensors = dict[str, Tensor]

for _name in ("torch.onnx", "onnxscript", "onnx_ir"):  # their notes are for their own developers
    logging.getLogger(_name).setLevel(logging.ERROR)


class _Call(nn.Module):
    def __init__(self, owner: nn.Module, function: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self.owner = owner
        self.function = function

    def forward(self, inputs: Tensors) -> Tensors:
        outputs = self.function(inputs)
        return {name: tensor.clone() for name, tensor in outputs.items()}


def trace(
    owner: nn.Module,
    function: Callable[[Tensors], Tensors],
    inputs: Tensors,
    varying: Mapping[str, Collection[int]],
) -> bytes:
    """Its weights are those of `owner`, by their names there. Outputs are named `new.NAME`.

    `varying` has each input's dimensions of any size. A branch on such a size fails the trace.
    """
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.no_grad():
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        sizes = {n: dict.fromkeys(varying.get(n, ()), torch.export.Dim.DYNAMIC) for n in inputs}
        call = _Call(owner, function)
        call.training = False
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            exported = torch.export.export(call, (inputs,), dynamic_shapes=(sizes,))
            _require_any_size(exported)
            program: Any = torch.onnx.export(
                exported,
                input_names=list(inputs),
                output_names=[f"new.{name}" for name in exported.call_spec.out_spec.context],
                opset_version=OPSET,
                custom_translation_table=_TRANSLATIONS,
                optimize=False,  # or weights would be folded into constants
                verbose=False,
            )
    graph = program.model.graph
    for name, _ in chain(call.named_parameters(), call.named_buffers()):
        if (weight := graph.initializers.pop(name, None)) is not None:
            weight.const_value = None
            weight.name = name.removeprefix("owner.")
            graph.inputs.append(weight)
    program.optimize()
    for unused in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(unused)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces
    return program.model_proto.SerializeToString()


def _require_any_size(exported: Any) -> None:
    """The tracer takes a branch on a size as a bound on that size, which a graph would ignore."""
    for size, bounds in exported.range_constraints.items():
        is_of_input = str(size).startswith("s")  # and not one that depends on the data
        if is_of_input and (bounds.lower > LEAST_POSITIONS or bounds.upper < 2**31):
            raise ValueError(f"its code holds only for sizes of {bounds.lower} to {bounds.upper}")


# Operations that PyTorch's exporter lacks, or translates inexactly.


def _stable_sort(values: Any, stable: Any = None, dim: int = -1, descending: bool = False) -> Any:
    """TopK breaks ties by index. It takes no booleans."""
    numbers = op.Cast(values, to=TensorProto.INT64) if values.dtype == TensorProto.BOOL else values
    return op.TopK(numbers, op.Gather(op.Shape(values), [dim]), axis=dim, largest=descending)


def _cumprod(values: Any, dim: int, dtype: Any = None) -> Any:
    """Along a short dimension of fixed size."""
    factors = [op.Slice(values, [at], [at + 1], [dim]) for at in range(values.shape[dim])]
    return op.Concat(*accumulate(factors, op.Mul), axis=dim)


def _searchsorted(sequence: Any, values: Any) -> Any:
    is_before = op.Less(sequence, op.Unsqueeze(values, [-1]))
    count = op.ReduceSum(op.Cast(is_before, to=TensorProto.FLOAT), [-1], keepdims=False)
    return op.Cast(count, to=TensorProto.INT64)


def _index_add(values: Any, dim: int, index: Any, source: Any, alpha: float = 1) -> Any:
    """ScatterND, the exporter's choice, may race on repeated indices if it has several threads."""
    others = [axis for axis in range(len(source.shape)) if axis != dim % len(source.shape)]
    index = op.Cast(op.Unsqueeze(index, others) if others else index, to=TensorProto.INT64)
    places = op.Expand(index, op.Shape(source))
    scaled = source if alpha == 1 else op.Mul(source, op.CastLike(alpha, source))
    return op.ScatterElements(values, places, scaled, axis=dim, reduction="add")


def _sigmoid(values: Any) -> Any:
    """ONNX Runtime's own rounds small results to 0, and the editor takes their logarithms."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(values)), op.CastLike(1, values)))


def _log_sigmoid(values: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(values)))


_TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.index_add.default: _index_add,
    torch.ops.aten.sigmoid.default: _sigmoid,
    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.cumprod.default: _cumprod,
    torch.ops.aten.searchsorted.Tensor: _searchsorted,
}
