"""Tiny random models of many kinds."""

from support import tiny_lm
from transformers import AutoConfig, AutoModelForImageTextToText

SIZES = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
PLAIN = "bloom cohere gemma gemma3_text gpt_bigcode granite olmo2 olmo3 phi phi3 qwen2 smollm3"
ARCHITECTURES = {name: {} for name in f"{PLAIN} stablelm starcoder2".split()} | {
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "mpt": {},
    "falcon": {"alibi": True},
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": EXPERTS,
    "llama4_text": {"intermediate_size_mlp": 48, "num_local_experts": 2},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 8,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 64,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": LINEAR,
}

# Each multimodal class, with its language model and its smallest vision tower.
TOWER = {"hidden_size": 16, "intermediate_size": 16}
LAYER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "gemma3": ("gemma3_text", LAYER | {"image_size": 32, "patch_size": 2}),
    "gemma4": ("gemma4_text", LAYER | {"num_key_value_heads": 2, "position_embedding_size": 16}),
    "qwen3_5": ("qwen3_5_text", TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
    "lfm2_vl": ("lfm2", LAYER),
}


def build(architecture, **settings):
    if architecture in WRAPPERS:
        inner, vision = WRAPPERS[architecture]
        text = build(inner, **ARCHITECTURES[inner] | settings).config.to_dict()
        config = AutoConfig.for_model(architecture, text_config=text, vision_config=vision)
        return AutoModelForImageTextToText.from_config(config).eval()
    known = AutoConfig.for_model(architecture).to_dict()
    return tiny_lm(architecture, **{k: v for k, v in SIZES.items() if k in known} | settings)
