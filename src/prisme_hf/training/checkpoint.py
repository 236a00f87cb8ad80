"""Training state in one safetensors file, replaced in one step."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import PrismeError
from ..storage import FORMAT, check_format, replacing
from .validation import Check

CHECKPOINT = "checkpoint.safetensors"


@dataclass
class Progress:
    """How far training has come."""

    fingerprint: str  # of everything that decides the result
    last_step: int  # the recipe's, or an earlier one once validation has stalled
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    stream_hash: str = ""  # chained over every batch so far
    checks: list[Check] = field(default_factory=list)
    peak_memory_mb: float = 0


@dataclass
class TrainingState:
    """All that a resumed run needs."""

    progress: Progress
    weights: dict[str, Tensor]
    optimiser: torch.optim.Optimizer
    best_weights: dict[str, Tensor] = field(default_factory=dict)  # at the best check so far
    averages: dict[str, Tensor] = field(default_factory=dict)  # if the recipe keeps them

    def save(self, path: Path) -> None:
        tensors = {f"weights/{name}": weight for name, weight in self.weights.items()}
        tensors |= {f"best/{name}": weight for name, weight in self.best_weights.items()}
        tensors |= {f"average/{name}": weight for name, weight in self.averages.items()}
        for number, state in self.optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{number}/{key}": value for key, value in state.items()}
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        header = json.dumps({"format": FORMAT, **asdict(self.progress)})
        with replacing(path) as scratch:
            save_file(tensors, scratch, {"prisme": header})

    @torch.no_grad()
    def load(self, path: Path, fingerprints: Collection[str]) -> None:
        """Go on from a checkpoint, which must have one of `fingerprints`."""
        states: dict[int, dict[str, Any]] = defaultdict(dict)
        try:
            with safe_open(path, "pt") as stored:
                header = json.loads((stored.metadata() or {}).get("prisme", "{}"))
                check_format(header.pop("format", None), path)
                if header["fingerprint"] not in fingerprints:
                    raise PrismeError(
                        f"{path} was made with other settings or data; use a new folder"
                    )
                for name in stored.offset_keys():
                    kind, _, key = name.partition("/")
                    if kind == "weights":
                        self.weights[key].copy_(stored.get_tensor(name))
                    elif kind == "best":
                        self.best_weights[key] = stored.get_tensor(name).clone()
                    elif kind == "average":
                        self.averages[key].copy_(stored.get_tensor(name))
                    else:
                        number, key = key.split("/")
                        states[int(number)][key] = stored.get_tensor(name).clone()
        except SafetensorError as error:
            raise PrismeError(
                f"{path} is damaged ({error}); restore it, or delete it to start this stage again"
            ) from None
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": states})
        self.progress = Progress(**asdict(self.progress) | header)

    @torch.no_grad()
    def update_averages(self, horizon: int) -> None:
        """Over about `horizon` steps, or the last third of a run that is still short."""
        share = max(1 / horizon, 3 / (self.progress.steps + 2))
        for name, average in self.averages.items():
            average.lerp_(self.weights[name], share)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """For a while, the model has the averaged weights, if there are any."""
        self._swap_averages()
        try:
            yield
        finally:
            self._swap_averages()

    @torch.no_grad()
    def _swap_averages(self) -> None:
        for name, average in self.averages.items():
            self.averages[name] = self.weights[name].clone()
            self.weights[name].copy_(average)

    def keep_as_best(self) -> None:
        self.best_weights = {n: w.detach().to("cpu", copy=True) for n, w in self.weights.items()}

    @torch.no_grad()
    def restore_best(self) -> None:
        for name, weight in (self.best_weights or self.averages).items():
            self.weights[name].copy_(weight)
