"""Training state in one safetensors file, replaced in one step."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import PrismeError
from ..storage import FORMAT, check_format, replacing


@dataclass
class Progress:
    """How far training has come."""

    fingerprint: str  # of everything that decides the result
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    stream_hash: str = ""  # chained over every batch so far


def save_checkpoint(
    path: Path, progress: Progress, weights: dict[str, Tensor], optimiser: torch.optim.Optimizer
) -> None:
    tensors = {f"weights/{name}": weight for name, weight in weights.items()}
    for number, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{number}/{key}": value for key, value in state.items()}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        save_file(tensors, scratch, {"prisme": json.dumps({"format": FORMAT, **asdict(progress)})})


@torch.no_grad()
def load_checkpoint(
    path: Path, fingerprint: str, weights: dict[str, Tensor], optimiser: torch.optim.Optimizer
) -> Progress:
    """Restore `weights` and `optimiser` from the checkpoint, if there is one."""
    if not path.exists():
        return Progress(fingerprint)
    states: dict[int, dict[str, Any]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as stored:
            header = json.loads((stored.metadata() or {}).get("prisme", "{}"))
            check_format(header.pop("format", None), path)
            if header["fingerprint"] != fingerprint:
                raise PrismeError(f"{path} was made with other settings or data; use a new folder")
            for name in stored.offset_keys():
                kind, _, key = name.partition("/")
                if kind == "weights":
                    weights[key].copy_(stored.get_tensor(name))
                else:
                    number, key = key.split("/")
                    states[int(number)][key] = stored.get_tensor(name).clone()
    except SafetensorError as error:
        raise PrismeError(
            f"{path} is damaged ({error}); restore it, or delete it to start this stage again"
        ) from None
    optimiser.load_state_dict(optimiser.state_dict() | {"state": states})
    return Progress(**header)
