"""The int8 fast path, thinking, against llama.cpp running the bare backbone in Q8_0.

It needs `pip install gguf`, and `llama-bench` on the PATH.
"""

import json
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import PreTrainedModel

from prisme_hf.inference.engine import Batch
from prisme_hf.inference.system import Dial, System

from . import Figures, Options, pretrained, summary
from .subjects import BUDGET_4, CONTROLLER, require_actions

SHORT_PROMPT = 40
ROWS = {
    "budget 0": Dial("uniform", 0),
    "the controller at two actions": CONTROLLER,
    "budget 4": BUDGET_4,
}


def measure(options: Options) -> Figures:
    tokens, long_prompt, turns = options.size((24, 512, 7), (4, 64, 2))
    stock = pretrained.system_on(pretrained.backbone(options))
    if (system := stock.on_fast_path(int8=True)) is stock:
        raise SystemExit("there is no fast path to time")
    for dial in ROWS.values():  # to open the editor's graphs
        _ours(system, [1, 2], dial, 1)
    ratios = defaultdict(list)
    theirs = []
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(stock.backbone, path := Path(scratch) / "backbone.gguf")
        for prompt in pretrained.prose(turns, long_prompt).tolist():
            theirs.append(_theirs(path, "-p", 0, "-d", SHORT_PROMPT, "-n", tokens) / tokens)
            for name, dial in ROWS.items():
                _, each = _ours(system, prompt[:SHORT_PROMPT], dial, tokens)
                ratios[name].append(each / theirs[-1])
            first, _ = _ours(system, prompt, CONTROLLER, 1)
            ratios["first"].append(first / _theirs(path, "-p", long_prompt, "-n", 0))
    figures = {f"a token, {n}": summary(ratios[n]) for n in ROWS}
    figures[f"the first token after {long_prompt}"] = summary(ratios["first"])
    return figures | {"llama.cpp's milliseconds for a token": summary(1000 * np.array(theirs))}


def _ours(system: System, prompt: list[int], dial: Dial, tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and the mean for each of so many more, through the engine."""
    generation = system.ask(prompt, dial, 1 + tokens)
    started = time.perf_counter()
    batch = Batch(system.backbone, [generation])
    begun = time.perf_counter()
    batch.finish()
    ended = time.perf_counter()
    require_actions(pretrained.actions_of(generation), dial)
    return begun - started, (ended - begun) / (len(generation.tokens) - 1)


def _theirs(path: Path, *sizes: object) -> float:
    """Seconds for the second of two runs, since the first reads the weights from the disk."""
    flags = map(str, [*sizes, "-r", 2, "--no-warmup", "-t", torch.get_num_threads()])
    command = ["llama-bench", "-m", path, "-o", "json", *flags]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return result["samples_ns"][-1] / 1e9


def write_gguf(lm: PreTrainedModel, path: Path) -> None:
    """For timing only, since the rotary layout is not converted."""
    config = lm.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    pieces = json.loads(pretrained.tokenizer().backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(pieces["vocab"], key=pieces["vocab"].get))
    writer.add_token_merges(list(map(" ".join, pieces["merges"])))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in lm.named_parameters():
        stored = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
