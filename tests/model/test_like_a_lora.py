"""What the libraries round a model do for a LoRA, they do for an editor."""

import pickle

import pytest
import torch
from peft import PeftModel
from support import EDITOR, assert_close, some_ids, tiny_lm
from transformers import AutoModelForCausalLM, Gemma3Config, Trainer, TrainingArguments

from prisme_hf import PrismeConfig, PrismeForCausalLM, to_adapter

both_forms = pytest.mark.parametrize("form", ["model", "adapter"])
IDS = some_ids(4, 6)


@torch.no_grad()
def edited(lm, form="adapter", **settings):
    """With an editor that changes the logits, behind an open gate."""
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR | {"router": "uniform"} | settings)
    for tensor in model.editor.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.15 * torch.randn_like(tensor))
    model.editor.relevance.weight.zero_()
    model.editor.relevance.bias.fill_(1)
    return model if form == "model" else to_adapter(model)


def trainer_of(model, folder, compute_metrics=None, **options):
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options)
    return Trainer(model, arguments, compute_metrics=compute_metrics)


@both_forms
def test_the_dial_reaches_the_second_pass_of_guidance(form):
    def guided(model, **dial):
        options = {"guidance_scale": 3.0, "do_sample": False, "max_new_tokens": 3}
        options |= {"output_scores": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(input_ids=IDS[:1], **options, **dial).scores)

    model = edited(tiny_lm(), form, budget=4)
    assert_close(guided(model, budget=0), guided(tiny_lm()))
    fixed = edited(tiny_lm(), form, budget=2, router="fixed")
    assert_close(guided(model, budget=2, router="fixed"), guided(fixed))
    assert not torch.allclose(guided(model), guided(tiny_lm()), atol=0.01)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])  # whose head is tied
@pytest.mark.parametrize("is_resized_first", [True, False])
def test_an_adapter_with_added_tokens_loads(architecture, is_resized_first, tmp_path):
    tiny_lm(architecture).save_pretrained(tmp_path / "base")

    def base():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    def resized(model, seed):
        torch.manual_seed(seed)
        model.resize_token_embeddings(80, mean_resizing=False)
        return model

    model = edited(resized(base(), 1)) if is_resized_first else resized(edited(base()), 1)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    loaded = PeftModel.from_pretrained(resized(base(), 2), tmp_path / "adapter")
    ids = torch.tensor([[5, 79, 7, 66]])
    assert_close(loaded(input_ids=ids).logits, model(input_ids=ids).logits)
    with pytest.raises(ValueError, match="another backbone"):
        PeftModel.from_pretrained(resized(tiny_lm(architecture, seed=1), 2), tmp_path / "adapter")


def test_new_embeddings_are_the_ones_that_the_decoder_reads():
    model = edited(tiny_lm())
    bare = tiny_lm()
    for each in (model, bare):
        each.set_input_embeddings(tiny_lm(seed=1).get_input_embeddings())
    assert_close(model(input_ids=IDS, budget=0).logits, bare(IDS).logits)


@both_forms
def test_compute_metrics_gets_the_logits_alone(form, tmp_path):
    seen = []
    lm = tiny_lm()
    trainer = trainer_of(edited(lm, form), tmp_path, lambda given: seen.append(given) or {})
    trainer.evaluate([{"input_ids": row, "labels": row} for row in IDS.tolist()])
    assert seen[0].predictions.shape == (*IDS.shape, 64)
    assert "actions_taken" not in lm.config.to_json_string()


@both_forms
def test_label_smoothing_trains_on_the_next_token(form, tmp_path):
    model = edited(tiny_lm(), form)
    trainer = trainer_of(model, tmp_path, label_smoothing_factor=1e-6)
    smoothed = trainer.compute_loss(model.eval(), {"input_ids": IDS, "labels": IDS})
    assert_close(smoothed, model(input_ids=IDS, labels=IDS).loss)


def test_lm_eval_finds_a_multimodal_backbones_context():
    resolve_max_length = pytest.importorskip("lm_eval.models.utils").resolve_max_length
    config = PrismeConfig(text_config=Gemma3Config(text_config={"max_position_embeddings": 8192}))
    assert resolve_max_length(config) == 8192
    config.get_text_config().max_position_embeddings = 4096
    assert resolve_max_length(PrismeConfig.from_dict(config.to_dict())) == 4096
    assert "n_positions" not in config.to_json_string()


@pytest.mark.parametrize("names", [[], ["default"], ["default", "__base__"], ["default"] * 8])
def test_adapter_names_are_one_for_each_prompt(names):
    model = edited(tiny_lm())
    with pytest.raises(ValueError, match="adapter_names has"):
        model(input_ids=IDS, adapter_names=names)
    with pytest.raises(ValueError, match="adapter_names has"):
        model.generate(input_ids=IDS, adapter_names=names, max_new_tokens=1)


@pytest.mark.parametrize("repeating", [{"num_beams": 2}, {"do_sample": True, "top_k": 1}])
def test_beams_and_samples_keep_their_prompts_adapter(repeating):
    model = pickle.loads(pickle.dumps(edited(tiny_lm())))
    options = {"input_ids": IDS[:2], "max_new_tokens": 3, "num_return_sequences": 2, **repeating}
    mixed = model.generate(adapter_names=["default", "__base__"], **options)
    ours = model.generate(**options)
    bare = tiny_lm().generate(**options)
    assert mixed.tolist() == ours[:2].tolist() + bare[2:].tolist()
    assert ours.tolist() != bare.tolist()
