"""Graphs on disk. A graph holds no weights, and is named after the code that it was traced from."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from ..errors import PrismeError
from ..storage import replacing

logger = logging.getLogger(__name__)
_HERE = Path(__file__).parent
_LIBRARIES = ("torch", "transformers", "onnx", "onnxscript")
_DIGEST_BYTES = 32

# Read at import, so that an upgrade under a running process cannot mislabel what it traces.
_SOURCES = sorted([*_HERE.glob("*.py"), *(_HERE.parent / "model").glob("*.py")])
_CODE = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()


@cache
def _versions() -> list[str]:
    return list(map(version, _LIBRARIES))


def path_of(*description: Any) -> Path:
    """`description` is all else that the graph depends on."""
    name = hashlib.sha256(repr((_CODE, _versions(), description)).encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE) / "prisme-hf/graphs" / name


def load(path: Path) -> bytes | None:
    """None if it is absent or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        if hashlib.sha256(content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
            return content[_DIGEST_BYTES:]
    return None


def load_or_make(path: Path, make: Callable[[], bytes]) -> bytes:
    if (graph := load(path)) is None:
        with torch.inference_mode(False), torch.no_grad():  # whatever mode the caller is in
            graph = make()
        try:
            with replacing(path) as scratch:
                scratch.write_bytes(hashlib.sha256(graph).digest() + graph)
        except (OSError, PrismeError) as error:
            logger.warning(
                "a graph could not be kept, so the next process makes it again: %s", error
            )
    return graph
