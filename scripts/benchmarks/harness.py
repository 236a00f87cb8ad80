"""What the benchmarks share."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from prisme_hf.allocator import keep_freed_memory
from prisme_hf.data.rows import TokenRows
from prisme_hf.ranks import world
from prisme_hf.runs.environment import hardware

# That of configs/pilot-103m.yaml, with a longer context.
SHAPE_103M = {
    "vocab_size": 32768,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "intermediate_size": 2048,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def begin() -> None:
    keep_freed_memory()  # as the command line does; it helps both sides alike
    print(f"{hardware()}, {torch.get_num_threads()} threads")


def random_backbone(**changes: Any) -> PreTrainedModel:
    torch.manual_seed(0)
    config = LlamaConfig(**SHAPE_103M | changes, bos_token_id=None, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config).to(world().device).eval()


def random_rows(count: int, prompt: int, answer: int, vocabulary: int) -> TokenRows:
    ids = np.random.default_rng(0).integers(vocabulary, size=(count, prompt + answer)).tolist()
    return TokenRows.from_pairs([(row[:prompt], row[prompt:]) for row in ids])
