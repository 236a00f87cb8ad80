"""The fast path at budget 4 against llama.cpp running the bare 103M backbone at F32.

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


def write_gguf(lm: PreTrainedModel, path: Path) -> None:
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
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(path: Path) -> None:
    write_gguf(lm := random_backbone(), path)
    ours = Contender(
        "prisme", Dial("uniform", 4), "fast", PrismeForCausalLM.from_backbone(lm).set_fast_path()
    )
    sizes = ["-p", 0, "-d", PROMPT, "-n", TOKENS, "-r", 3, "-t", torch.get_num_threads()]
    command, rounds = ["llama-bench", "-m", path, "-o", "json", *map(str, sizes)], []
    for _ in range(ROUNDS):
        (row,) = time_decoding([ours], [list(range(PROMPT))] * 3, TOKENS)
        (theirs,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        rounds.append((row["ms_per_token"], median(theirs["samples_ns"]) / TOKENS / 1e6))
    fast, llama = map(median, zip(*rounds, strict=True))
    ratio = median(a / b for a, b in rounds)
    print(f"fast path {fast:.1f} ms, llama.cpp {llama:.1f} ms; ratio {ratio:.2f}")


if __name__ == "__main__":
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch) / "backbone.gguf")
