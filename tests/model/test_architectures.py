"""Tiny random models of many kinds, each under the core of the contract."""

import pytest
import torch
from support import EDITOR, assert_close, some_ids, tiny_lm
from transformers import AutoConfig

from prisme_hf import PrismeForCausalLM, to_adapter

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


def build(architecture, **settings):
    known = AutoConfig.for_model(architecture).to_dict()
    return tiny_lm(architecture, **{k: v for k, v in SIZES.items() if k in known} | settings)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.no_grad()
def test_budget_0_is_the_backbone_and_the_cache_is_exact(architecture):
    lm = build(architecture, **ARCHITECTURES[architecture])
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR)
    model.editor.write.weight.normal_()
    for form, batch in ((model, 1), (to_adapter(model), 2)):
        ids = some_ids(batch, 9)
        assert torch.equal(form(input_ids=ids, budget=0).logits, lm(ids).logits)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        mask = torch.ones_like(ids)
        output = form.generate(input_ids=ids, attention_mask=mask, budget=2, **options)
        whole = form(input_ids=output.sequences[:, :-1], budget=2).logits[:, -3:]
        assert_close(torch.stack(output.logits, 1), whole)
        assert not torch.allclose(whole, lm(output.sequences[:, :-1]).logits[:, -3:], atol=0.01)


def test_a_model_with_no_attention_is_refused_by_name():
    with pytest.raises(ValueError, match="MambaForCausalLM: it has no attention layer"):
        PrismeForCausalLM.from_backbone(build("mamba"), **EDITOR)
