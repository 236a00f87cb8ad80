"""The training loop of every stage."""

import hashlib
import logging
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..allocator import release_free_memory
from ..errors import DivergedError, InterruptedRunError, PrismeError
from ..migrate import hashed_recipes
from ..products import quick_products
from ..ranks import on_first_rank, world
from ..storage import sha256_json
from ..terminal import progress as progress_bar
from .checkpoint import CHECKPOINT, Progress, TrainingState
from .clock import Cap, Clock
from .monitor import Monitor
from .optimiser import Muon
from .peak_memory import PeakMemory
from .recipe import Recipe
from .stream import Step
from .validation import Check, best_check, has_stalled, is_past_its_best

logger = logging.getLogger(__name__)

MAX_GRADIENT_NORM = 1.0


class Objective(nn.Module):
    """What a stage minimises. Calling it on one part of a step gives that part of the loss."""

    flops_per_token: float | None = None
    is_16_bit = False  # if so, Muon works in bfloat16 on a CPU too
    allows_tf32 = False  # for the products of float32 matrices
    runs_backbone = False  # whose large products repay a kernel for each shape

    def draw(self, step: int) -> Step[Any]:
        raise NotImplementedError

    def prepare(self) -> None:
        """Work that counts as training time, and is skipped once no step is left."""

    def validate(self) -> tuple[float, float]:
        """(exact match, loss) on the validation rows."""
        raise PrismeError("check_every must be 0 for a stage that has no validation rows")

    def best_of(self, checks: Sequence[Check]) -> Check:
        """The check whose weights are kept."""
        return best_check(checks)

    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        """Whether to start the decay of the rate now."""
        return has_stalled(checks, patience)

    def is_finished(self, checks: Sequence[Check]) -> bool:
        """Whether to stop at once, with no decay of the rate."""
        return is_past_its_best(checks)

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def is_hidden_matrix(self, name: str, weight: Tensor) -> bool:
        """These get weight decay, and Muon if the recipe has it. The rest get plain AdamW."""
        return weight.ndim == 2


@dataclass(frozen=True)
class TrainingContext:
    """Where one job keeps its checkpoints and logs, and under what conditions it runs."""

    folder: Path
    label: str
    cap: Cap | None = None
    precision: str = "no"  # or "bf16", for autocast on any device but a CPU
    trackers: tuple[str, ...] = ()
    # A cap cuts training off. Within an allowance, the checks shorten the schedule to fit.
    allowed_core_seconds: float | None = None
    deadline: float | None = None  # in `time.monotonic`; the rate decays in time to end by then

    def part(self, name: str, deadline: float | None = None) -> "TrainingContext":
        label = f"{self.label} {name}"
        return replace(self, folder=self.folder / name, label=label, deadline=deadline)


def train(
    objective: Objective,
    recipe: Recipe,
    context: TrainingContext,
    pause_at: int | None = None,
    paused_at: int = 0,
) -> dict[str, Any]:
    """Train from the checkpoint, if there is one, to the last step, the cap or `pause_at`.

    Returns the stage's record. If the recipe has checks, the weights end as the best check's.
    """
    accelerator = _accelerator(context)
    if not accelerator.verify_device_map(objective):
        objective.to(accelerator.device)
    state = _starting_state(objective, recipe, context.folder / CHECKPOINT)
    progress = state.progress
    module = accelerator.prepare_model(objective)
    accelerator.init_trackers("trackers")
    monitor = Monitor(accelerator, context.folder, progress, objective.flops_per_token)
    clock = Clock(context.folder, context.cap)
    on_first_rank(clock.save)
    capped = on_first_rank(clock.is_up)
    started = saved_at = time.monotonic()
    allowed = context.deadline - started if context.deadline else math.inf

    def goes_on() -> bool:
        return not capped and progress.steps < min(progress.last_step, pause_at or recipe.steps)

    def save() -> None:
        progress.peak_memory_mb = max(progress.peak_memory_mb, memory.megabytes)
        state.save(context.folder / CHECKPOINT)
        clock.save()

    _end_within(context.allowed_core_seconds, recipe, progress)
    if goes_on():
        if progress.steps not in (0, paused_at):  # a planned pause is no news
            logger.info(f"{context.label}: resuming after step {progress.steps}")
        objective.prepare()
    bar = progress_bar(context.label, total=progress.last_step, initial=progress.steps)
    precision = quick_products() if objective.runs_backbone else nullcontext()
    precision = _in_tf32() if objective.allows_tf32 else precision
    with (
        _noting_signals() as signalled,
        flushing_denormals(),
        precision,
        PeakMemory() as memory,
        bar,
    ):
        while goes_on():
            step = objective.draw(progress.steps)
            loss = _accumulate(module, step, accelerator, context.precision)
            norm = nn.utils.clip_grad_norm_(state.weights.values(), MAX_GRADIENT_NORM)
            # One exchange settles the loss and every decision, so that no rank acts alone.
            now = time.monotonic()
            due = now - saved_at >= recipe.checkpoint_seconds
            is_late = now - started >= (1 - recipe.decay_share) * allowed
            is_over = now - started >= allowed
            votes = loss.new_tensor([signalled.is_set(), clock.is_up(), due, is_late, is_over])
            shared = accelerator.reduce(torch.cat([loss[None], votes]), "sum")
            if not (shared[0] + norm).isfinite():
                raise DivergedError(
                    f"{context.label}: the loss is not finite at step {progress.steps + 1}; "
                    "the last checkpoint is untouched. Try a lower learning rate"
                )
            total_loss, stopping, capped, due, is_late, is_over = shared.tolist()
            if is_late:
                end = progress.steps + 1
                end = end if is_over else recipe.end_of_decay_from(end)
                progress.last_step = min(progress.last_step, end)
            rate = recipe.rate_at(progress.steps, progress.last_step)
            _update(state, step, rate)
            if recipe.average_steps:
                state.update_averages(recipe.average_steps)
            if recipe.check_every and (
                progress.steps % recipe.check_every == 0 or progress.steps == progress.last_step
            ):
                with state.averaged():
                    _check(objective, recipe, state, clock)
                _end_within(context.allowed_core_seconds, recipe, progress)
            if monitor.observe(total_loss, rate) and accelerator.is_main_process:
                clock.save()
            bar.total = progress.last_step
            bar.set_postfix_str(monitor.summary, refresh=False)
            bar.update()
            if stopping or due or not goes_on():
                on_first_rank(save)
                saved_at = time.monotonic()
            if stopping:
                raise InterruptedRunError(
                    f"{context.label}: stopped and saved after step {progress.steps}; "
                    "the same command goes on from there"
                )
    for tracker in accelerator.trackers:
        tracker.finish()
    state.restore_best()
    complete = progress.steps == progress.last_step
    if capped and not complete:
        logger.warning(
            f"{context.label}: incomplete; the time cap was reached after step {progress.steps}"
        )
    return (
        asdict(progress)
        | clock.read()
        | {"complete": complete, "world_size": accelerator.num_processes}
        | ({"best": objective.best_of(progress.checks)} if progress.checks else {})
    )


def _accelerator(context: TrainingContext) -> Accelerator:
    """Without mixed precision, of which Accelerate keeps one setting for the whole process.

    So another trainer's setting neither conflicts with `context.precision` nor overrides it.
    """
    is_cpu = world().device.type == "cpu"
    accelerator = Accelerator(
        cpu=is_cpu, log_with=list(context.trackers) or None, project_dir=context.folder
    )
    accelerator.native_amp = False
    accelerator.scaler = None
    return accelerator


def _starting_state(objective: Objective, recipe: Recipe, checkpoint: Path) -> TrainingState:
    weights = objective.trained_weights()
    first_batch = objective.draw(0).digest.hex()
    settings = recipe.model_dump(mode="json", exclude={"checkpoint_seconds"})
    forms = hashed_recipes(settings, Recipe().model_dump())
    fingerprints = [sha256_json([form, first_batch, list(weights)]) for form in forms]
    progress = Progress(fingerprints[0], recipe.steps)
    state = TrainingState(progress, weights, make_optimiser(objective, recipe))
    if recipe.average_steps:
        state.averages = {name: weight.detach().clone() for name, weight in weights.items()}
    if checkpoint.exists():
        state.load(checkpoint, fingerprints)
    return state


def make_optimiser(objective: Objective, recipe: Recipe) -> Muon:
    weights = objective.trained_weights()
    matrices = {name: w for name, w in weights.items() if objective.is_hidden_matrix(name, w)}
    return Muon(
        weights,
        orthogonalised=matrices if recipe.optimiser == "muon" else (),
        decayed=matrices,
        lr=recipe.learning_rate,
        weight_decay=recipe.weight_decay,
        in_16_bits=objective.is_16_bit,
    )


def _accumulate(
    module: nn.Module, step: Step[Any], accelerator: Accelerator, precision: str
) -> Tensor:
    device = accelerator.device.type
    is_mixed = precision == "bf16" and device != "cpu"
    total = torch.zeros((), device=accelerator.device)
    for part in step.parts:
        is_local = part is not step.parts[-1] and hasattr(module, "no_sync")
        with module.no_sync() if is_local else nullcontext():  # type: ignore[operator]
            with torch.autocast(device, torch.bfloat16) if is_mixed else nullcontext():
                loss = module(part)
            accelerator.backward(loss * accelerator.num_processes)  # ranks average; we want the sum
        total += loss.detach()
    return total


def _update(state: TrainingState, step: Step[Any], rate: float) -> None:
    for group in state.optimiser.param_groups:
        group["lr"] = rate
    state.optimiser.step()
    state.optimiser.zero_grad()
    progress = state.progress
    progress.steps += 1
    progress.examples += step.examples
    progress.tokens += step.tokens
    progress.stream_hash = hashlib.sha256(progress.stream_hash.encode() + step.digest).hexdigest()


def _check(objective: Objective, recipe: Recipe, state: TrainingState, clock: Clock) -> None:
    """Keep the best weights; and once validation stalls, end the schedule with its decay."""
    progress = state.progress
    release_free_memory()  # or the gaps between batches of many shapes add up
    exact_match, loss = objective.validate()
    spent = clock.read()["core_seconds"]
    check = Check(step=progress.steps, exact_match=exact_match, loss=loss, core_seconds=spent)
    progress.checks.append(check)
    if objective.best_of(progress.checks) is check:
        state.keep_as_best()
    if objective.is_finished(progress.checks):
        progress.last_step = progress.steps
    elif objective.has_converged(progress.checks, recipe.patience):
        progress.last_step = min(progress.last_step, recipe.end_of_decay_from(progress.steps))


def _end_within(core_seconds: float | None, recipe: Recipe, progress: Progress) -> None:
    """Plan the end as late as leaves time for the decay, when the pace is best known."""
    if core_seconds is None or not progress.checks:
        return
    check = on_first_rank(lambda: progress.checks[-1])  # each rank has a clock of its own
    affordable = int(check["step"] * core_seconds / check["core_seconds"])
    if recipe.end_of_decay_from(check["step"] + recipe.check_every) > affordable:
        progress.last_step = min(progress.last_step, max(progress.steps, affordable))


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
def _in_tf32() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """Sharp attention breeds denormal numbers, on which a CPU is many times slower."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
