"""Which kernel reads quantised weights fastest: one token through every matrix of the 103M shape.

Nothing else of the model is run. It needs `pip install onnx onnxruntime`.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from harness import begin, interleaved, random_backbone
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from torch.ao.quantization import quantize_dynamic as dynamic_int8

from prisme_hf.model.compiling import Compiled, fused
from prisme_hf.model.int8 import in_int8

ROUNDS = 40
INT4_GROUP = 32

Product = Callable[[Tensor], Tensor]


def through_all(products: list[Product], vectors: list[Tensor]) -> list[Tensor]:
    return [fused(product, vector) for product, vector in zip(products, vectors, strict=True)]


def packed_int8(layer: nn.Linear) -> Product:
    """Only bfloat16 activations get a vectorised kernel."""
    rounded = in_int8(layer)
    scale = rounded.scale.bfloat16()
    return lambda vector: torch._weight_int8pack_mm(vector.bfloat16(), rounded.steps, scale)


def packed_int4(layer: nn.Linear) -> Product:
    """For timing only: the steps and their scales are arbitrary."""
    rows, columns = layer.weight.shape
    steps = torch.randint(16, (rows, columns), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(steps, 1)
    scales = torch.rand(columns // INT4_GROUP, rows, 2).bfloat16()
    kernel = torch._weight_int4pack_mm_for_cpu
    return lambda vector: kernel(vector.bfloat16(), packed, INT4_GROUP, scales)


def onnx_int8(layers: list[nn.Linear], vectors: list[Tensor]) -> Callable[[], Any]:
    helper = onnx.helper
    value = partial(helper.make_tensor_value_info, elem_type=onnx.TensorProto.FLOAT)
    numbered = list(enumerate(layers))
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"]) for n, _ in numbered],
        "products",
        [value(f"x{n}", shape=[1, layer.in_features]) for n, layer in numbered],
        [value(f"y{n}", shape=[1, layer.out_features]) for n, layer in numbered],
        [onnx.numpy_helper.from_array(layer.weight.T.numpy(), f"w{n}") for n, layer in numbered],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # others run after it
    with tempfile.TemporaryDirectory() as scratch:
        quantize_dynamic(model, path := Path(scratch) / "int8.onnx", per_channel=True)
        session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {f"x{n}": each.numpy() for n, each in enumerate(vectors)})


@torch.no_grad()
def main() -> None:
    backbone = random_backbone().requires_grad_(False)
    layers = [module for module in backbone.modules() if isinstance(module, nn.Linear)]
    vectors = [torch.randn(1, layer.in_features) for layer in layers]
    compiled = Compiled(through_all)
    kernels = {
        "float32, compiled": (compiled, layers),
        "int8, compiled": (compiled, map(in_int8, layers)),
        "dynamic int8": (through_all, dynamic_int8(nn.ModuleList(layers))),
        "packed int8": (through_all, map(packed_int8, layers)),
        "packed int4": (through_all, map(packed_int4, layers)),
    }
    works = {name: partial(run, list(each), vectors) for name, (run, each) in kernels.items()}
    seconds = interleaved(works | {"ONNX Runtime, int8": onnx_int8(layers, vectors)}, ROUNDS)
    for name, time in seconds.items():
        print(f"{name}: {1000 * time:.1f} ms, {time / seconds['float32, compiled']:.2f}")


if __name__ == "__main__":
    begin()
    main()
