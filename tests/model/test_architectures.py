"""Tiny random models of many kinds, each under the core of the contract."""

import pytest
import torch
from architectures import ARCHITECTURES, WRAPPERS, build
from support import EDITOR, assert_close, copy_task, small_tokenizer, some_ids

from prisme_hf import PrismeForCausalLM, fit, to_adapter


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
    frozen, *edited, controlled, lora = (row["loss"] for row in result.rows)
    assert max(edited) < frozen != lora and controlled <= frozen  # two rows may not earn an action
    assert "vis" not in (tmp_path / "out/lora/adapter_config.json").read_text().replace("revis", "")


def test_a_model_with_no_attention_is_refused_by_name():
    with pytest.raises(ValueError, match="MambaForCausalLM: it has no attention layer"):
        PrismeForCausalLM.from_backbone(build("mamba"), **EDITOR)
