"""Tiny random models of many kinds, each under the core of the contract."""

import pytest
import torch
from support import EDITOR, assert_close, copy_task, small_tokenizer, some_ids, tiny_lm
from transformers import AutoConfig, AutoModelForImageTextToText

from prisme_hf import PrismeForCausalLM, fit, to_adapter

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


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *WRAPPERS])
@torch.no_grad()
def test_budget_0_is_the_backbone_and_the_cache_is_exact(architecture):
    lm = build(architecture, **ARCHITECTURES.get(architecture, {}))
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR)
    model.editor.glance.write.weight.normal_()
    for form, batch in ((model, 1), (to_adapter(model), 2)):
        ids = some_ids(batch, 9)
        assert torch.equal(form(input_ids=ids, budget=0).logits, lm(ids).logits)
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        mask = torch.ones_like(ids)
        output = form.generate(input_ids=ids, attention_mask=mask, budget=2, **options)
        whole = form(input_ids=output.sequences[:, :-1], budget=2).logits[:, -3:]
        assert_close(torch.stack(output.logits, 1), whole)
        assert not torch.allclose(whole, lm(output.sequences[:, :-1]).logits[:, -3:], atol=0.01)


@pytest.mark.parametrize("architecture", WRAPPERS)
@torch.no_grad()
def test_a_multimodal_backbone_is_saved_whole(architecture, tmp_path):
    model = PrismeForCausalLM.from_backbone(build(architecture), **EDITOR)
    model.editor.glance.write.weight.normal_()
    model.save_pretrained(tmp_path)
    loaded = PrismeForCausalLM.from_pretrained(tmp_path)
    assert type(loaded.backbone) is type(model.backbone)
    assert torch.equal(loaded(some_ids(1, 9)).logits, model(some_ids(1, 9)).logits)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_fit_takes_a_multimodal_checkpoint(architecture, tmp_path):
    tokenizer = small_tokenizer()
    build(architecture, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    options = {"steps": 4, "batch_size": 4, "learning_rate": 0.02, "compare": "lora"}
    result = fit(tmp_path / "base", copy_task(20), tmp_path / "out", **options, **EDITOR)
    frozen, *edited, lora = (row["loss"] for row in result.rows)
    assert max(edited) < frozen != lora
    assert "vis" not in (tmp_path / "out/lora/adapter_config.json").read_text().replace("revis", "")


def test_a_model_with_no_attention_is_refused_by_name():
    with pytest.raises(ValueError, match="MambaForCausalLM: it has no attention layer"):
        PrismeForCausalLM.from_backbone(build("mamba"), **EDITOR)
