"""A few weights that tell a backbone from any other, in whichever dtype it is loaded."""

import base64
import math
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone import decoder_of, head_weight_of

_MATRIX_SAMPLES = 32
# The head's last rows may be those of added tokens, which start at random.
_COMPARED_HEAD_SAMPLES = 8
_MATRIX_TOLERANCE = 0.01  # above the rounding of bfloat16
_TENSOR_SAMPLES = 4
_FLOAT32_TOLERANCE = 1e-4  # two machines that merge the same LoRA round differently


def signature(lm: PreTrainedModel) -> dict[str, Any]:
    """`samples` are rounded weights of three matrices, and `tensors` exact ones of all tensors."""
    shape = list(head_weight_of(lm).shape)
    tensors = {
        kind: base64.b64encode(values.numpy().astype("<f4").tobytes()).decode()
        for kind, values in _tensor_samples(lm).items()
    }
    described = {"model_type": lm.config.model_type, "head_shape": shape}
    return described | {"samples": _matrix_samples(lm, shape), "tensors": tensors}


def signature_mismatch(expected: dict[str, Any], lm: PreTrainedModel) -> str | None:
    """A backbone whose vocabulary has been resized is still the same one."""
    if expected["model_type"] != lm.config.model_type:
        return f"model_type is {lm.config.model_type}, not {expected['model_type']}"
    shape = list(head_weight_of(lm).shape)
    reason = "the architecture is the same, but the weights differ"
    if shape != expected["head_shape"]:
        reason = f"head_shape is {shape}, not {expected['head_shape']}"
    if shape[1:] != expected["head_shape"][1:]:
        return reason
    found = _matrix_samples(lm, expected["head_shape"])
    for name in expected["samples"].keys() & found.keys():
        count = _COMPARED_HEAD_SAMPLES if name == "head" else _MATRIX_SAMPLES
        before, now = (torch.tensor(side[name][:count]) for side in (expected["samples"], found))
        if (before - now).norm() > _MATRIX_TOLERANCE * before.norm():
            return reason
    stored = expected.get("tensors", {})  # earlier releases did not write them
    for kind, now in _tensor_samples(lm).items():
        before = torch.tensor(np.frombuffer(base64.b64decode(stored.get(kind, "")), "<f4"))
        if before.shape == now.shape and not _differ_by_rounding(before, now):
            return f"the weights differ in {kind}, as they would after merging a LoRA"
    return None


def _differ_by_rounding(first: Tensor, second: Tensor) -> bool:
    """Values that a 16-bit dtype holds exactly are taken to have been rounded to it."""
    tolerance = _FLOAT32_TOLERANCE
    for dtype in (torch.float16, torch.bfloat16):
        if any(torch.equal(side.to(dtype).float(), side) for side in (first, second)):
            tolerance = torch.finfo(dtype).eps
    floor = tolerance * float(first.abs().mean()) / 16 + 1e-7  # for values near zero
    return torch.allclose(first, second, rtol=tolerance, atol=floor)


@torch.no_grad()
def _tensor_samples(lm: PreTrainedModel) -> dict[str, Tensor]:
    """By a tensor's name without its layer's number. Embeddings may be resized, so are left out."""
    embeddings = [module.weight for module in lm.modules() if isinstance(module, nn.Embedding)]
    samples = defaultdict(list)
    for name, weight in decoder_of(lm).named_parameters():
        if _is_readable(weight) and not any(weight is table for table in embeddings):
            kind = re.sub(r"\b\d+\b", "*", name).replace(".base_layer", "")
            samples[kind].append(_evenly_spaced(weight, _TENSOR_SAMPLES, weight.numel()))
    return {kind: torch.cat(values) for kind, values in samples.items()}


@torch.no_grad()
def _matrix_samples(lm: PreTrainedModel, head_shape: list[int]) -> dict[str, list[float]]:
    """The head is sampled as if it had this shape."""
    inner = [weight for weight in decoder_of(lm).parameters() if weight.ndim == 2]
    matrices = {"head": head_weight_of(lm)}
    matrices |= {"middle": inner[len(inner) // 2], "last": inner[-1]}
    samples = {}
    for name, weight in matrices.items():
        if _is_readable(weight):
            size = math.prod(head_shape) if name == "head" else weight.numel()
            values = _evenly_spaced(weight, _MATRIX_SAMPLES, size).tolist()
            samples[name] = [float(f"{value:.4g}") for value in values]
    return samples


def _is_readable(weight: Tensor) -> bool:
    """Not quantised, offloaded or sharded."""
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point()
    return is_plain and not weight.is_meta and weight.numel() > 0


def _evenly_spaced(weight: Tensor, count: int, size: int) -> Tensor:
    at = torch.arange(count) * (size - 1) // (count - 1)
    return weight.flatten()[at.clamp(max=weight.numel() - 1)].float().cpu()
