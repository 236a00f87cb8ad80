"""Each rank's memory after a forward pass of a frozen backbone under FSDP, on a CPU.

python scripts/benchmarks/sharded_memory.py MODEL RANKS
"""

import ctypes
import os
import sys
import tempfile

import psutil
import torch
from torch import distributed, multiprocessing
from transformers import AutoConfig, AutoModelForCausalLM

from prisme_hf.model.backbone import decoder_of
from prisme_hf.training.sharding import load_sharded


def own_megabytes() -> float:
    """Less the pages of mapped files, which all ranks share and the system can take back."""
    ctypes.CDLL(None).malloc_trim(0)  # or what is free for reuse would count
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


@torch.no_grad()
def measure(rank: int, ranks: int, model: str, meeting: str) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    os.environ |= {"LOCAL_WORLD_SIZE": str(ranks), "ACCELERATE_USE_CPU": "true"}
    distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=ranks)
    before = own_megabytes()
    lm = load_sharded(model)
    decoder_of(lm)(input_ids=torch.ones(1, 4, dtype=torch.long), use_cache=False)
    weights = list(lm.parameters())
    whole = sum(weight.numel() * weight.element_size() for weight in weights)
    held = sum(getattr(weight, "_local_tensor", weight).nbytes for weight in weights)
    grown = own_megabytes() - before
    print(
        f"rank {rank}: {held / 1e6:.0f} of {whole / 1e6:.0f} MB of weights; grew by {grown:.0f} MB"
    )
    distributed.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[2])
    with torch.device("meta"):  # so that importing the model's code is not counted
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        arguments = (count, sys.argv[1], folder)
        multiprocessing.start_processes(measure, arguments, count, start_method="fork")
