import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraModel, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file, save_file
from support import EDITOR, assert_close, randomised, some_ids, tiny_lm
from transformers import AutoModelForCausalLM, GenerationMixin, PreTrainedModel

from prisme_hf import PrismeAdapterConfig, from_adapter, to_adapter
from prisme_hf.model import private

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
    adapted = get_peft_model(tiny_lm(), PrismeAdapterConfig(**EDITOR))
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
    (tmp_path / "config.json").write_text(json.dumps(config | {"prisme_format": 4}))
    with pytest.raises(ValueError, match="format 4"):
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
