"""Each rank's memory after a forward pass of a frozen backbone under FSDP, on a CPU."""

import ctypes
import os
import tempfile
from multiprocessing import get_context

import psutil
import torch
from torch import distributed
from transformers import AutoConfig, AutoModelForCausalLM

from prisme_hf.model.backbone import decoder_of
from prisme_hf.training.sharding import load_sharded

from . import Figures, Options, summary

MODEL = "HuggingFaceTB/SmolLM2-135M"


def measure(options: Options) -> Figures:
    ranks = options.size(4, 2)
    with tempfile.TemporaryDirectory() as folder, get_context("spawn").Pool(ranks) as pool:
        by_rank = pool.starmap(on_rank, [(rank, ranks, folder) for rank in range(ranks)], 1)
    whole, held, grown = zip(*by_rank, strict=True)
    megabytes = {
        "MB of weights in all": whole[0],
        "MB of weights that a rank holds": max(held),
        "MB by which a rank grew, at least": min(grown),
        "MB by which a rank grew, at most": max(grown),
    }
    return {label: summary([round(size)]) for label, size in megabytes.items()}


def own_megabytes() -> float:
    """Less the pages of mapped files, which all ranks share and the system can take back."""
    ctypes.CDLL(None).malloc_trim(0)  # or what is free for reuse would count
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


@torch.no_grad()
def on_rank(rank: int, ranks: int, meeting: str) -> tuple[float, float, float]:
    """Megabytes: of all the weights, of those held here, and by which this process grew."""
    with torch.device("meta"):  # so that importing the model's code is not counted
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    os.environ |= {"LOCAL_WORLD_SIZE": str(ranks), "ACCELERATE_USE_CPU": "true"}
    distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=ranks)
    before = own_megabytes()
    lm = load_sharded(MODEL)
    decoder_of(lm)(input_ids=torch.ones(1, 4, dtype=torch.long), use_cache=False)
    weights = list(lm.parameters())
    whole = sum(weight.numel() * weight.element_size() for weight in weights)
    held = sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)
    grown = own_megabytes() - before
    distributed.destroy_process_group()
    return whole / 1e6, held / 1e6, grown
