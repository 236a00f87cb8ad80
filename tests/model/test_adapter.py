import json
from importlib import import_module
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, LoraModel, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from support import EDITOR, assert_close, randomised, small_tokenizer, some_ids, tiny_lm
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

from prisme_hf import PrismeAdapterConfig, PrismeForCausalLM, from_adapter, to_adapter
from prisme_hf.model import private
from prisme_hf.model.signature import signature, signature_mismatch

IDS = some_ids(2, 7)


def logits(model, **dial):
    return model(input_ids=IDS, **dial).logits


@pytest.fixture
def saved(tmp_path):
    """An adapter's folder, and its logits."""
    tiny_lm().save_pretrained(tmp_path / "base")
    adapted = randomised(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"),
        "adapter",
        ["value"],
        router="value",
    )
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", logits(adapted)


def without(path, name):
    save_file({key: value for key, value in load_file(path).items() if name not in key}, path)


def test_only_the_editor_trains_and_saves(saved):
    adapted = get_peft_model(tiny_lm(), PrismeAdapterConfig(**EDITOR, looks_back=True))
    assert all(
        weight.requires_grad == ("prisme_" in name) for name, weight in adapted.named_parameters()
    )
    keys = load_file(saved[0] / "adapter_model.safetensors")
    assert {key.split("prisme_editors.")[1] for key in keys} == set(
        adapted.prisme_parts().editor.state_dict()
    )


def test_using_a_new_adapter_outside_training_changes_nothing():
    adapted = get_peft_model(tiny_lm(), PrismeAdapterConfig(**EDITOR))
    with torch.no_grad():
        first = logits(adapted)
    assert_close(logits(adapted), first)
    assert not adapted.prisme_parts().editor.is_centred


@pytest.mark.parametrize(
    "load",
    [
        lambda folder: PeftModel.from_pretrained(tiny_lm(), folder),
        AutoPeftModelForCausalLM.from_pretrained,
        AutoModelForCausalLM.from_pretrained,
    ],
    ids=["peft", "auto-peft", "transformers"],
)
def test_loading_restores_weights_and_calibration_or_refuses(saved, load):
    folder, expected = saved
    assert torch.equal(logits(load(str(folder))), expected)
    without(folder / "adapter_model.safetensors", "read_slot")
    with pytest.raises(ValueError, match=r"missing 1 weights, such as marks\.read_slot\.weight"):
        logits(load(str(folder)))


def test_switching_disabling_and_unloading(saved):
    folder, expected = saved
    plain = logits(tiny_lm())
    adapted = get_peft_model(tiny_lm(), PrismeAdapterConfig(**EDITOR)).eval()
    first = logits(adapted)
    adapted.load_adapter(folder, "second")
    assert torch.equal(logits(adapted), first)
    adapted.set_adapter("second")
    assert_close(logits(adapted), expected)
    with adapted.disable_adapter():
        assert torch.equal(logits(adapted, budget=8), plain)
    bare = adapted.unload()
    assert torch.equal(logits(bare), plain)
    assert bare.state_dict().keys() == tiny_lm().state_dict().keys()


def test_the_forms_convert_with_equal_logits(tmp_path):
    model = randomised(tiny_lm(), router="value", budget=8)
    adapted = to_adapter(model)
    from_adapter(adapted).save_pretrained(tmp_path)
    for other in (adapted, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(logits(other), logits(model))


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_merging_is_refused_with_the_reason(method):
    with pytest.raises(ValueError, match="a loop that runs after the backbone"):
        getattr(randomised(tiny_lm(), "adapter"), method)()


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"seed": 1}, "weights differ"),
        ({"architecture": "qwen3"}, "model_type"),
        ({"vocab_size": 70}, "head_shape"),
    ],
)
def test_the_wrong_backbone_is_refused(saved, other, cause):
    with pytest.raises(ValueError, match=f"another backbone.*{cause}"):
        PeftModel.from_pretrained(tiny_lm(**other), saved[0])


def test_the_right_backbone_in_another_dtype_is_accepted(saved):
    assert logits(PeftModel.from_pretrained(tiny_lm().bfloat16(), saved[0])).isfinite().all()


def test_a_checkpoint_that_lacks_a_weight_or_is_too_new_is_refused(tmp_path):
    randomised(tiny_lm()).save_pretrained(tmp_path)
    without(tmp_path / "model.safetensors", "token_mean")
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as editor\.reader\.token_mean"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"prisme_format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_half_precision_checkpoint_keeps_its_editor_exact(tmp_path):
    model = randomised(tiny_lm().bfloat16())
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.backbone.dtype == torch.bfloat16
    torch.testing.assert_close(
        loaded.editor.state_dict(), model.editor.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("hooks", "owners"),
    [
        (private.ModelHooks, (PreTrainedModel, GenerationMixin)),
        (private.TunerHooks, (LoraModel,)),
        (private.LayerHooks, (BaseTunerLayer,)),
    ],
)
def test_the_private_names_we_override_still_exist(hooks, owners):
    for name in (name for name in vars(hooks) if not name.startswith("__")):
        assert any(hasattr(owner, name) for owner in owners), (
            f"{name} has moved: see model/private.py"
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", ["q_proj", "v_proj", "up_proj"])
def test_a_backbone_with_a_small_lora_merged_is_another_one(saved, target, dtype):
    config = LoraConfig(target_modules=[target], layers_to_transform=[0], init_lora_weights=False)
    config.lora_alpha = 0.02 if dtype == torch.float32 else 0.5
    merged = get_peft_model(tiny_lm(), config).merge_and_unload().to(dtype)
    with pytest.raises(ValueError, match=f"another backbone.*{target}"):
        PeftModel.from_pretrained(merged, saved[0])


@pytest.mark.parametrize("trained", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_does_not_make_another_backbone(trained, loaded):
    assert signature_mismatch(signature(tiny_lm().to(trained)), tiny_lm().to(loaded)) is None


@pytest.mark.parametrize("own", [None, 3, [3, 4]])
def test_unloading_takes_the_adapters_stop_tokens_away(own):
    lm = tiny_lm(eos_token_id=own)
    adapted = get_peft_model(lm, PrismeAdapterConfig(**EDITOR, stop_token_ids=[9]))
    adapted.add_adapter("second", PrismeAdapterConfig(**EDITOR, stop_token_ids=[8]))
    assert lm.generation_config.eos_token_id[:2] == [8, 9]
    assert adapted.unload().generation_config.eos_token_id == own


def test_a_new_editor_finds_its_backbones_tokenizer(base, tmp_path):
    def table(model):
        return model.prisme_parts().editor.reader.spellings

    def lm():
        return AutoModelForCausalLM.from_pretrained(base)

    expected = table(PrismeForCausalLM.from_backbone(lm(), tokenizer=small_tokenizer(), **EDITOR))
    assert torch.equal(table(PrismeForCausalLM.from_backbone(base, **EDITOR)), expected)
    config = PrismeAdapterConfig(**EDITOR)
    for _ in range(2):
        assert torch.equal(table(get_peft_model(lm(), config)), expected)
    get_peft_model(lm(), PrismeAdapterConfig(**EDITOR, spelt_tokens=0)).save_pretrained(tmp_path)
    assert not table(PeftModel.from_pretrained(lm(), tmp_path, is_trainable=True)).numel()
    tiny_lm().save_pretrained(tmp_path / "bare")
    with pytest.warns(UserWarning, match="has no tokenizer"):
        assert not table(PrismeForCausalLM.from_backbone(tmp_path / "bare", **EDITOR)).numel()


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_a_data_parallel_replica_trains_through_its_own_weights(form):
    """`Trainer` makes such replicas whenever one process sees two GPUs."""
    model = randomised(tiny_lm(), form, tuned=()).train()
    inputs = {"input_ids": IDS, "labels": IDS, "budget": 2, "router": "uniform"}
    expected = model(**inputs).loss
    replicate = import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    with mock.patch.object(replicate, "_broadcast_coalesced_reshape", broadcast):
        replica = replicate.replicate(model, [0, 1])[1]
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    loss = replica(**inputs).loss
    assert_close(loss, expected)
    loss.backward()
    assert model.prisme_parts().editor.glance.write.weight.grad.abs().sum() > 0


def test_in_training_only_positions_with_a_loss_think():
    model = randomised(tiny_lm(), tuned=()).train()
    labels = IDS.masked_fill(torch.arange(7) < 5, -100)
    dial = {"budget": 2, "router": "uniform"}
    output = model(input_ids=IDS, labels=labels, **dial)
    assert output.actions_taken.tolist() == [[0, 0, 0, 0, 2, 2, 0]] * 2
    every = model(input_ids=IDS, **dial).logits[:, 4:6]
    assert_close(output.loss, torch.nn.functional.cross_entropy(every.mT, IDS[:, 5:]))
