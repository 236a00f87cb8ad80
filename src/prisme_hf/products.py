"""Quicker float32 matrix products on CPUs for which PyTorch's default library is not tuned.

PyTorch gives float32 products to MKL, which on AMD's AVX-512 CPUs takes twice as long as oneDNN.
Allowing bfloat16 sends them to oneDNN, which takes up the offer only on a CPU with AMX. So the
setting is used only where a trial product shows that nothing is rounded.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_FEWEST_TOKENS = 4  # for fewer, reading the weights is all the work, and MKL is quicker
_KEPT_KERNELS = "128"  # oneDNN compiles one for each shape, and would keep 700 MB of them
_SETTINGS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def has_bfloat16() -> bool:
    """Whether the CPU has the instructions."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def limit_kept_kernels() -> None:
    """Before a backbone's first pass: oneDNN reads this once, and even a GELU goes through it."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KEPT_KERNELS)


@contextmanager
def quick_products(tokens: int = _FEWEST_TOKENS) -> Iterator[None]:
    """For a pass of the backbone or its head over so many `tokens`. A user's own setting stays."""
    if tokens >= _FEWEST_TOKENS and _SETTINGS.fp32_precision == "none" and has_slow_defaults():
        with _through_onednn():
            yield
    else:
        yield


@contextmanager
def _through_onednn() -> Iterator[None]:
    _SETTINGS.fp32_precision = "bf16"
    try:
        yield
    finally:
        _SETTINGS.fp32_precision = "none"


@cache
def has_slow_defaults() -> bool:
    """Whether this is such a CPU: one with bfloat16 instructions, and no AMX."""
    if not has_bfloat16():
        return False
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    thirds = torch.full_like(identity, 1 / 3)
    with _through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(thirds @ identity, thirds)
