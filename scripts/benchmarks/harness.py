"""What the benchmarks share. Each prints ratios measured within one run; use a quiet machine."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from prisme_hf.allocator import keep_freed_memory
from prisme_hf.config.loading import load_config
from prisme_hf.data.rows import TokenRows
from prisme_hf.scoring.latency import synchronised_time
from prisme_hf.study.environment import hardware
from prisme_hf.systems.sizing import decoder_config


def begin() -> None:
    keep_freed_memory()  # as the command line does; it helps both sides alike
    print(f"{hardware()}, {torch.get_num_threads()} threads")


def random_backbone(preset: str = "pilot-103m", *overrides: str) -> PreTrainedModel:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(decoder_config(load_config(preset, overrides))).eval()


def random_rows(count: int, prompt: int, answer: int, vocabulary: int) -> TokenRows:
    ids = np.random.default_rng(0).integers(vocabulary, size=(count, prompt + answer)).tolist()
    return TokenRows.from_pairs([(row[:prompt], row[prompt:]) for row in ids])


def interleaved(works: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Median seconds of each, taking turns, after one round of warm-up."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(repeats + 1):
        for name, work in works.items():
            started = synchronised_time()
            work()
            seconds[name].append(synchronised_time() - started)
    return {name: median(times[1:]) for name, times in seconds.items()}
