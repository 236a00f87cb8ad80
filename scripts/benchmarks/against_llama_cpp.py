"""The fast path against llama.cpp running the bare 103M backbone.

Float32 meets F32, and the int8 step meets Q8_0.
It needs `pip install gguf`, and `llama-bench` on the PATH.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import gguf
import torch
from harness import begin, random_backbone
from transformers import PreTrainedModel

from prisme_hf import PrismeForCausalLM
from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.system import Dial

PROMPT, TOKENS, ROUNDS = 40, 32, 5
BUDGETS = (0, 4)


def write_gguf(lm: PreTrainedModel, path: Path, kind: gguf.GGMLQuantizationType) -> None:
    """For timing only: the rotary layout is not converted, and there is no tokenizer."""
    config, writer = lm.config, gguf.GGUFWriter(path, "llama")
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
        stored = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def compare(lm: PreTrainedModel, path: Path, kind: str) -> None:
    write_gguf(lm, path, gguf.GGMLQuantizationType[kind])
    model = PrismeForCausalLM.from_backbone(lm).set_fast_path(int8=kind == "Q8_0")
    ours = [Contender("prisme", Dial("uniform", budget), "fast", model) for budget in BUDGETS]
    sizes = ["-p", 0, "-d", PROMPT, "-n", TOKENS, "-r", 3, "-t", torch.get_num_threads()]
    command = ["llama-bench", "-m", path, "-o", "json", *map(str, sizes)]
    rounds = []
    for _ in range(ROUNDS):
        rows = time_decoding(ours, [list(range(PROMPT))] * 3, TOKENS)
        (theirs,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        llama = median(theirs["samples_ns"]) / TOKENS / 1e6
        rounds.append((llama, *(row["ms_per_token"] / llama for row in rows)))
    llama, *ratios = map(median, zip(*rounds, strict=True))
    print(f"{kind}: llama.cpp takes {llama:.1f} ms")
    for budget, ratio in zip(BUDGETS, ratios, strict=True):
        print(f"  budget {budget} takes {ratio:.2f} of that")


if __name__ == "__main__":
    begin()
    backbone = random_backbone()
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("F32", "Q8_0"):
            compare(backbone, Path(scratch) / f"{name}.gguf", name)
