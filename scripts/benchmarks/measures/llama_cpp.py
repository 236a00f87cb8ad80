"""The int8 fast path, thinking, against llama.cpp running the bare backbone in Q8_0.

It needs `pip install gguf`, and `llama-bench` on the PATH.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import gguf
import numpy as np
import torch
from transformers import PreTrainedModel

from prisme_hf.model.compiling import Compiled
from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.system import Dial

from . import Figures, Options, summary
from .subjects import BUDGET_4, CONTROLLER, backbone_for, require_actions, texts, with_editor

PROMPT = 40
ROWS = {  # a dial and its target
    "budget 0": (Dial("uniform", 0), None),
    "the controller at two actions": (CONTROLLER, 0.9),
    "budget 4": (BUDGET_4, 1),
}


def measure(options: Options) -> Figures:
    tokens, turns = options.size((32, 12), (4, 2))
    backbone = backbone_for(options)
    model = with_editor(backbone).set_fast_path(int8=True)
    contenders = [Contender("prisme", dial, "fast", model) for dial, _ in ROWS.values()]
    theirs = np.zeros(turns)
    ours = np.zeros((len(ROWS), turns))
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(backbone, path := Path(scratch) / "backbone.gguf")
        for turn, prompt in enumerate(texts(turns, PROMPT).tolist()):
            rows = time_decoding(contenders, [prompt], tokens)
            for contender, row in zip(contenders, rows, strict=True):
                require_actions(torch.tensor(row["mean_actions"]), contender.dial)
            ours[:, turn] = [row["ms_per_token"] for row in rows]
            theirs[turn] = llama_milliseconds(path, tokens)
    if Compiled.failure:
        raise SystemExit(f"there is no fast path to time: {Compiled.failure}")
    figures = {
        f"int8, {name}": summary(times / theirs, at_most=target)
        for (name, (_, target)), times in zip(ROWS.items(), ours, strict=True)
    }
    return figures | {"llama.cpp's milliseconds": summary(theirs)}


def llama_milliseconds(path: Path, tokens: int) -> float:
    sizes = ["-p", 0, "-d", PROMPT, "-n", tokens, "-r", 3, "-t", torch.get_num_threads()]
    command = ["llama-bench", "-m", path, "-o", "json", *map(str, sizes)]
    (result,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return median(result["samples_ns"]) / tokens / 1e6


def write_gguf(lm: PreTrainedModel, path: Path) -> None:
    """For timing only: the rotary layout is not converted, and there is no tokenizer."""
    config = lm.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in lm.named_parameters():
        stored = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
