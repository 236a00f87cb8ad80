"""The training loop of every stage."""

import hashlib
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..errors import InterruptedRunError, PrismeError
from ..ranks import on_first_rank, world
from ..storage import sha256_json
from ..terminal import progress as progress_bar
from ..terminal import say
from .checkpoint import Progress, load_checkpoint, save_checkpoint
from .clock import Cap, Clock
from .monitor import Monitor
from .optimiser import Muon
from .recipe import Recipe
from .stream import Step

CHECKPOINT = "checkpoint.safetensors"
MAX_GRADIENT_NORM = 1.0


class Objective(nn.Module):
    """What a stage minimises. Calling it on one part of a step gives that part of the loss."""

    flops_per_token: float | None = None

    def draw(self, step: int) -> Step[Any]:
        raise NotImplementedError

    def prepare(self) -> None:
        """Work that counts as training time, and is skipped once no step is left."""

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def takes_muon(self, name: str, weight: Tensor) -> bool:
        return weight.ndim == 2


@dataclass(frozen=True)
class Workplace:
    """Where one job keeps its checkpoints and logs, and under what conditions it runs."""

    folder: Path
    label: str
    cap: Cap | None = None
    precision: str = "no"  # Accelerate's `mixed_precision`; a CPU always computes in float32
    trackers: tuple[str, ...] = ()

    def part(self, name: str) -> "Workplace":
        return replace(self, folder=self.folder / name, label=f"{self.label} {name}")


def train(objective: Objective, recipe: Recipe, place: Workplace) -> dict[str, Any]:
    """Train to the last step or the cap, from the checkpoint if there is one. Returns a record."""
    on_cpu = world().device.type == "cpu"
    accelerator = Accelerator(
        cpu=on_cpu,
        mixed_precision="no" if on_cpu else place.precision,
        log_with=list(place.trackers) or None,
        project_dir=place.folder,
    )
    objective.to(accelerator.device)
    weights = objective.trained_weights()
    optimiser = make_optimiser(objective, recipe)
    decisive = recipe.model_dump(exclude={"checkpoint_seconds"})
    fingerprint = sha256_json([decisive, objective.draw(0).digest.hex(), list(weights)])
    path = place.folder / CHECKPOINT
    progress = load_checkpoint(path, fingerprint, weights, optimiser)
    if 0 < progress.steps < recipe.steps:
        say(f"{place.label}: resuming after step {progress.steps}")
    module = accelerator.prepare_model(objective)
    accelerator.init_trackers("trackers")
    monitor = Monitor(accelerator, place.folder, progress, recipe.steps, objective.flops_per_token)
    clock, saved_at = Clock(place.folder, place.cap), time.monotonic()
    on_first_rank(clock.record)

    def save() -> None:
        save_checkpoint(path, progress, weights, optimiser)
        clock.record()

    capped = on_first_rank(clock.is_up)
    if progress.steps < recipe.steps and not capped:
        objective.prepare()
    bar = progress_bar(place.label, recipe.steps, progress.steps)
    with _noting_signals() as signalled, _flushing_denormals(), bar as advance:
        while progress.steps < recipe.steps and not capped:
            step, rate = objective.draw(progress.steps), recipe.rate_at(progress.steps)
            loss = _accumulate(module, step, accelerator)
            norm = nn.utils.clip_grad_norm_(weights.values(), MAX_GRADIENT_NORM)
            # One exchange settles the loss and every decision, so that no rank acts alone.
            due = time.monotonic() - saved_at >= recipe.checkpoint_seconds
            votes = loss.new_tensor([signalled.is_set(), clock.is_up(), due])
            shared = accelerator.reduce(torch.cat([loss[None], votes]), "sum")
            if not (shared[0] + norm).isfinite():
                raise PrismeError(
                    f"{place.label}: the loss is not finite at step {progress.steps + 1}; "
                    "the last checkpoint is untouched. Try a lower learning rate"
                )
            total_loss, stopping, capped, due = shared.tolist()
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
            optimiser.zero_grad()
            _count(progress, step)
            if monitor.observe(progress, total_loss, rate) and accelerator.is_main_process:
                clock.record()
            advance(monitor.summary)
            if stopping or capped or due or progress.steps == recipe.steps:
                on_first_rank(save)
                saved_at = time.monotonic()
            if stopping:
                raise InterruptedRunError(
                    f"{place.label}: stopped and saved after step {progress.steps}; "
                    "the same command goes on from there"
                )
    for tracker in accelerator.trackers:
        tracker.finish()
    if not (complete := progress.steps == recipe.steps):
        say(f"{place.label}: incomplete; the time cap was reached after step {progress.steps}")
    ranks = accelerator.num_processes
    return asdict(progress) | clock.read() | {"complete": complete, "world_size": ranks}


def make_optimiser(objective: Objective, recipe: Recipe) -> Muon:
    weights, uses_muon = objective.trained_weights(), recipe.optimiser == "muon"
    matrices = {n: w for n, w in weights.items() if uses_muon and objective.takes_muon(n, w)}
    others = [weight for name, weight in weights.items() if name not in matrices]
    return Muon(matrices.values(), others, recipe.learning_rate, recipe.weight_decay)


def _accumulate(module: nn.Module, step: Step[Any], accelerator: Accelerator) -> Tensor:
    total = torch.zeros((), device=accelerator.device)
    for part in step.parts:
        is_local = part is not step.parts[-1] and hasattr(module, "no_sync")
        with module.no_sync() if is_local else nullcontext():  # type: ignore[operator]
            loss = module(part)
            accelerator.backward(loss * accelerator.num_processes)  # ranks average; we want the sum
        total += loss.detach()
    return total


def _count(progress: Progress, step: Step[Any]) -> None:
    progress.steps += 1
    progress.examples += step.examples
    progress.tokens += step.tokens
    progress.stream_hash = hashlib.sha256(progress.stream_hash.encode() + step.digest).hexdigest()


@contextmanager
def _noting_signals() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a flag, so that the step in hand is finished and saved."""
    signalled = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, lambda *_: signalled.set()) for number in numbers}
    try:
        yield signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Sharp attention breeds denormal numbers, on which a CPU is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
