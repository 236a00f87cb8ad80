"""Giving a graph its weights: as they are, or in 8 bits."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor
from torch.nn import functional as F

from .sessions import Arrays, session_of

BLOCK = 128  # weights that share a scale; with Q8_0's 32, a token takes a quarter longer
WEIGHTS = "weights.bin"
_ALIGNMENT = 4096  # so that the file can be mapped into memory
_ROWS_AT_ONCE = 512  # that are rounded together, within the processor's cache


def with_constants(
    graph: bytes, weights: Arrays, int8: bool = False
) -> tuple[onnx.ModelProto, Arrays]:
    """The graph without those of its inputs that are weights, and the arrays that it now lacks."""
    model = onnx.load_from_string(graph)
    own = {each.name: weights[each.name] for each in model.graph.input if each.name in weights}
    _remove(model.graph.input, own)
    for node in model.graph.node:
        if int8 and node.op_type == "FusedMatMul":
            own |= _in_int8(node, torch.from_numpy(own[node.input[1]]))
    used = {name for node in model.graph.node for name in node.input}
    return model, {name: own[name] for name in own if name in used or not int8}


def session_with(graph: bytes, weights: Arrays, int8: bool, **sizes: int) -> Any:
    """`sizes` fixes the last dimension of some inputs, which saves working shapes out each time."""
    model, constants = with_constants(graph, weights, int8)
    options = onnxruntime.SessionOptions()
    for each in model.graph.input:
        if each.name in sizes:
            name = each.type.tensor_type.shape.dim[-1].dim_param
            options.add_free_dimension_override_by_name(name, sizes[each.name])
    for name, array in constants.items():
        _add_external(model, name, array, location="memory")
    values = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, constants.values()))
    options.add_external_initializers(list(constants), values)
    session = session_of(model.SerializeToString(), torch.get_num_threads(), options)
    session.constants = constants, values  # it reads some of them where they lie
    return session


def save_together(models: Mapping[str, tuple[onnx.ModelProto, Arrays]], folder: Path) -> None:
    """As NAME.onnx, with their weights in one file. A tensor that several use is written once."""
    offsets: dict[tuple[int, int], int] = {}
    with (folder / WEIGHTS).open("wb") as file:
        for graph, (model, constants) in models.items():
            for name, array in constants.items():
                if array.nbytes < _ALIGNMENT:
                    model.graph.initializer.append(numpy_helper.from_array(array, name))
                    continue
                if (key := (array.ctypes.data, array.nbytes)) not in offsets:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    offsets[key] = file.tell()
                    file.write(array.tobytes())
                place = {"location": WEIGHTS, "offset": offsets[key], "length": array.nbytes}
                _add_external(model, name, array, **place)
            (folder / f"{graph}.onnx").write_bytes(model.SerializeToString())


def _add_external(model: onnx.ModelProto, name: str, array: Any, **place: Any) -> None:
    kind = helper.np_dtype_to_tensor_dtype(array.dtype)
    stub = model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)
    stub.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        stub.external_data.add(key=key, value=str(value))


def _remove(values: Any, names: Collection[str]) -> None:
    for number in reversed(range(len(values))):
        if values[number].name in names:
            del values[number]


def _in_int8(node: onnx.NodeProto, weight: Tensor) -> Arrays:
    """Turn a product into one that rounds both its sides, a block at a time."""
    rows = weight if helper.get_node_attr_value(node, "transB") else weight.T
    pieces = map(_rounded, rows.split(_ROWS_AT_ONCE))
    steps, scales = (torch.cat(each).numpy() for each in zip(*pieces, strict=True))
    names = [f"{node.input[1]}.{part}" for part in ("steps", "scales")]
    sizes = {"N": rows.shape[0], "K": rows.shape[1], "bits": 8, "block_size": BLOCK}
    inputs = [node.input[0], *names]
    options: dict[str, Any] = {"domain": node.domain, "accuracy_level": 4, **sizes}
    node.CopyFrom(helper.make_node("MatMulNBits", inputs, node.output, node.name, **options))
    return dict(zip(names, (steps, scales), strict=True))


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, blocks, BLOCK] steps, of which 128 is zero, and [rows, blocks] scales."""
    blocks = F.pad(rows, (0, -rows.shape[1] % BLOCK)).reshape(len(rows), -1, BLOCK)
    scales = blocks.abs().amax(-1).clamp(min=1e-20) / 127
    return (blocks / scales[..., None]).add_(128.5).to(torch.uint8), scales
