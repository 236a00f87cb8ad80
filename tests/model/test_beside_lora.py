"""What people do with a LoRA works with both of our forms, or is refused by name."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support import EDITOR, assert_close, some_ids, tiny_lm
from transformers import AutoModelForCausalLM

from prisme_hf import PrismeAdapterConfig, PrismeForCausalLM

IDS = some_ids(3, 8)
GREEDY = {"max_new_tokens": 4, "do_sample": False}
every_form = pytest.mark.parametrize("form", ["lora", "adapter", "model"])
peft_forms = pytest.mark.parametrize("form", ["lora", "adapter"])
our_forms = pytest.mark.parametrize("form", ["adapter", "model"])


def config_of(form):
    if form == "lora":
        return LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    return PrismeAdapterConfig(**EDITOR)


@torch.no_grad()
def disturbed(model):
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.add_(0.3 * torch.randn_like(weight))
    return model.eval()


def trained(form, lm=None):
    lm = lm or tiny_lm()
    if form == "model":
        return disturbed(PrismeForCausalLM.from_backbone(lm, **EDITOR))
    return disturbed(get_peft_model(lm, config_of(form)))


def logits(model, **options):
    return model(input_ids=IDS, **options).logits


@every_form
def test_the_last_hidden_state_is_what_the_head_reads(form):
    model = trained(form)
    output = model(input_ids=IDS, output_hidden_states=True)
    assert_close(model.get_output_embeddings()(output.hidden_states[-1]), output.logits)


@every_form
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_apart(form, duplicate):
    model = trained(form)
    expected = model.generate(input_ids=IDS, **GREEDY)
    twin = duplicate(model)
    assert not torch.equal(disturbed(model).generate(input_ids=IDS, **GREEDY), expected)
    assert torch.equal(twin.generate(input_ids=IDS, **GREEDY), expected)


@our_forms
@torch.no_grad()
def test_torch_compile(form):
    torch.compiler.reset()
    model = trained(form, tiny_lm(num_hidden_layers=1))
    assert_close(logits(torch.compile(model, backend="eager")), logits(model))


@every_form
def test_a_mixture_of_experts_returns_its_routers_outputs(form):
    sizes = {"intermediate_size": 16, "num_key_value_heads": 2, "num_local_experts": 2}
    model = trained(form, tiny_lm("mixtral", **sizes))
    output = model(input_ids=IDS, labels=IDS, output_router_logits=True)
    assert len(output.router_logits) == 2 and output.aux_loss > 0


@every_form
def test_the_vocabulary_can_grow(form):
    model = trained(form)
    before = logits(model)
    model.resize_token_embeddings(70)
    assert model.config.vocab_size == model(input_ids=IDS + 6).logits.shape[-1] == 70
    assert_close(logits(model)[..., :64], before)


@peft_forms
def test_loading_with_little_memory(form, tmp_path):
    model = trained(form)
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(tiny_lm(), tmp_path, low_cpu_mem_usage=True)
    assert_close(logits(loaded), logits(model))


@peft_forms
@pytest.mark.parametrize("beams", [1, 2])
@torch.no_grad()
def test_each_row_gets_the_adapter_that_it_names_in_one_pass(form, beams):
    model = trained(form)
    model.add_adapter("other", config_of(form))
    model.set_adapter("other")
    disturbed(model)
    names = ["other", "__base__", "default"]
    options = {"input_ids": IDS, "num_beams": beams, **GREEDY}
    passes = []
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        mixed = model.generate(adapter_names=names, **options)
    assert len(passes) == GREEDY["max_new_tokens"]
    with model.disable_adapter():
        alone = {"__base__": model.generate(**options)}
    for name in ("other", "default"):
        model.set_adapter(name)
        alone[name] = model.generate(**options)
    assert mixed.tolist() == [alone[name][row].tolist() for row, name in enumerate(names)]
    assert len({str(tokens) for tokens in alone.values()}) == 3
    for wrong in (["other", "default"], ["absent"] * 3):
        with pytest.raises(ValueError, match=r"adapter_names|absent"):
            logits(model, adapter_names=wrong)


@peft_forms
def test_a_reference_adapter_made_as_trl_makes_it_equals_the_original(form):
    model = trained(form)
    logits(model.train())  # a first training batch, on which an editor fixes its means
    model.add_adapter("ref", model.peft_config["default"])
    for name, weight in model.named_parameters():
        if ".default." in name:
            model.get_parameter(name.replace(".default.", ".ref.")).data.copy_(weight)
    expected = logits(model.eval())
    model.set_adapter("ref")
    assert_close(logits(model), expected)


@our_forms
def test_a_budget_in_the_generation_config_is_a_default(form):
    model = trained(form)
    plain, edited = (model.generate(input_ids=IDS, budget=n, **GREEDY).tolist() for n in (0, 4))
    model.generation_config.budget = 0
    assert model.generate(input_ids=IDS, **GREEDY).tolist() == plain != edited
    assert model.generate(input_ids=IDS, budget=4, **GREEDY).tolist() == edited


@our_forms
def test_continuous_batching_is_refused_by_name(form):
    with pytest.raises(NotImplementedError, match="continuous batching"):
        trained(form).generate_batch(IDS.tolist())


def test_a_head_that_was_trained_apart_is_neither_tied_again_nor_lost(tmp_path):
    lm = tiny_lm(tie_word_embeddings=True)
    lm.lm_head = torch.nn.Linear(32, 64, bias=False)
    expected = logits(lm)
    PrismeForCausalLM.from_backbone(lm, **EDITOR).save_pretrained(tmp_path)
    assert torch.equal(logits(lm), expected)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path), budget=0), expected)
