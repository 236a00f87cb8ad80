"""Decode latency at batch 1, the study's primary cost, and the costs reported beside it.

Contenders take turns on every prompt, so that a machine's drift falls on all of them alike.
"""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..inference.system import Dial, generate_greedily
from ..model.controller import SIGNALS, Controller
from ..model.settings import MAX_BUDGET
from ..model.versions import CACHE
from ..terminal import progress
from ..training.peak_memory import PeakMemory, accelerators_in_use
from .operations import Operations
from .statistics import median_interval

THROUGHPUT_BATCH = 32
SCRIPTED_ACTIONS = 2
_WARM_UPS = 2
_SCRIPT_GAIN = 1e4  # a gap of a thousandth is heard, and one of rounding is not


@dataclass(frozen=True)
class Contender:
    system: str
    dial: Dial
    path: str  # "stock" or "fast"
    model: PreTrainedModel


@torch.no_grad()
def script_controller(controller: Controller) -> None:
    """Set an untrained controller's weights so that it stops by itself after two actions.

    It is told the lengths of the slots' sum and of the last edit. They are equal until the second
    action, so two of its units measure their gap, and any gap cancels the gain that it expects.
    """
    for layer in (controller.read, controller.mix):
        for weight in layer.parameters():
            weight[:2] = 0
    controller.step[:, :2] = 0
    lengths = slice(-2 * SIGNALS - 2, -2 * SIGNALS)
    controller.read.weight[:2, lengths] = _SCRIPT_GAIN * torch.tensor([[1, -1], [-1, 1]])
    controller.predict.weight[:MAX_BUDGET, :2] = -1
    controller.predict.bias[:MAX_BUDGET] = 1


def synchronised_time() -> float:
    """The time, once the accelerators have done all that was queued."""
    for device in accelerators_in_use():
        torch.accelerator.synchronize(device)
    return time.perf_counter()


class _Stopwatch:
    """A streamer. `generate` hands it the prompt once set-up is over, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Tensor) -> None:
        self.times.append(synchronised_time())

    def end(self) -> None:
        pass

    @property
    def seconds_per_token(self) -> float:
        return (self.times[-1] - self.times[0]) / (len(self.times) - 1)


def _decode(
    contender: Contender, ids: Tensor, cache: Any, tokens: int, stops: tuple[int, ...]
) -> tuple[float, float]:
    """Seconds and actions per token, from the prompt's last token on, where thinking starts."""
    stopwatch = _Stopwatch()
    options = {CACHE: copy.deepcopy(cache), "max_new_tokens": tokens, "streamer": stopwatch}
    _, actions = generate_greedily(contender.model, ids, contender.dial, stops, **options)
    return stopwatch.seconds_per_token, float(actions.float().mean())


def _prefill(model: PreTrainedModel, ids: Tensor) -> Cache | None:
    """A cache of all but the last token. It serves every dial: memory never depends on edits."""
    if ids.shape[1] == 1:
        return None
    # Any budget above 0 has the tokens noted now, and not while the clock runs.
    thinking = {"budget": 1, "router": "fixed", "logits_to_keep": 1}
    options = thinking if hasattr(model, "prisme_parts") else {}
    return model.base_model(input_ids=ids[:, :-1], use_cache=True, **options)[CACHE]


@torch.no_grad()
def time_decoding(
    contenders: Sequence[Contender],
    prompts: Sequence[list[int]],
    tokens: int,
    stops: tuple[int, ...] = (),
) -> list[dict[str, Any]]:
    """A row for each contender. The first of each path is the backbone, to which ratios refer."""
    seconds, actions = np.zeros((2, len(contenders), _WARM_UPS + len(prompts)))
    rng = np.random.default_rng(0)
    for item, prompt in enumerate(progress("timing", [prompts[0]] * _WARM_UPS + list(prompts))):
        ids = torch.tensor([prompt], device=contenders[0].model.device)
        models = {contender.model for contender in contenders}
        caches = {model: _prefill(model, ids) for model in models}
        for number in rng.permutation(len(contenders)):
            contender = contenders[number]
            measured = _decode(contender, ids, caches[contender.model], tokens, stops)
            seconds[number, item], actions[number, item] = measured
    milliseconds = 1000 * seconds[:, _WARM_UPS:]
    actions = actions[:, _WARM_UPS:]
    context = round(fmean(map(len, prompts)))
    rows = []
    for number, contender in enumerate(contenders):
        backbone = next(n for n, other in enumerate(contenders) if other.path == contender.path)
        own = milliseconds[number]
        operations = Operations.of(contender.model, context)
        mean_actions = float(actions[number].mean())
        rows.append(
            {"system": contender.system, **contender.dial._asdict(), "path": contender.path}
            | _median_with_bounds("ms_per_token", own)
            | _median_with_bounds("ratio", own / milliseconds[backbone])
            | {
                "ratio_to_stock": float(np.median(own / milliseconds[0])),
                "mean_actions": mean_actions,
                "operations": operations.backbone + operations.extra(*contender.dial, mean_actions),
                "item_ms": own.round(4).tolist(),
            }
        )
    return rows


def _median_with_bounds(name: str, values: Any) -> dict[str, float | None]:
    interval = median_interval(values)
    return {name: interval.mean, f"{name}_low": interval.low, f"{name}_high": interval.high}


@torch.no_grad()
def time_bulk(
    contenders: Sequence[Contender],
    prompts: Sequence[list[int]],
    prefill_tokens: int,
    tokens: int,
    repeats: int,
) -> list[dict[str, float]]:
    """Prefill time, throughput at batch 32 and peak memory. The first contender is the backbone."""
    device = contenders[0].model.device
    stream = np.concatenate(prompts)
    long = torch.tensor(np.resize(stream, (1, prefill_tokens)), device=device)
    wide = torch.tensor(
        np.resize(stream, (THROUGHPUT_BATCH, min(map(len, prompts)))), device=device
    )
    caches = {m: _prefill(m, wide) for m in {c.model for c in contenders}}

    def read(contender: Contender) -> Any:
        return contender.model(long, use_cache=True, logits_to_keep=1, **contender.dial.keywords())

    peaks = [peak_bytes(lambda c=c: read(c), c.model) for c in contenders]  # type: ignore[misc]
    reading, stepping = np.zeros((2, len(contenders), repeats))
    for repeat in progress("prefill and batches", range(repeats)):
        for number, contender in enumerate(contenders):
            started = synchronised_time()
            read(contender)
            reading[number, repeat] = synchronised_time() - started
            stepping[number, repeat], _ = _decode(
                contender, wide, caches[contender.model], tokens, ()
            )
    return [
        {
            "prefill_ms": 1000 * median(reading[number]),
            "prefill_ratio": median(reading[number] / reading[0]),
            "batch32_tokens_per_second": THROUGHPUT_BATCH / median(stepping[number]),
            "peak_memory_mb": peaks[number] / 1e6,
        }
        for number in range(len(contenders))
    ]


def peak_bytes(work: Callable[[], Any], model: torch.nn.Module) -> int:
    """The model's weights, plus the most that tensors made by `work` held at once."""
    weights = sum(weight.nbytes for weight in model.parameters())
    if accelerators_in_use():
        with PeakMemory() as memory:
            work()
        return weights + round(1e6 * (memory.megabytes - memory.megabytes_at_start))
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(
        activities=activities, profile_memory=True, acc_events=True
    ) as profile:
        work()
    events = sorted(profile.events() or [], key=lambda event: event.time_range.end)
    return weights + max(accumulate((event.self_cpu_memory_usage for event in events), initial=0))
