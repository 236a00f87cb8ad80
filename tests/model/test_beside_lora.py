"""What people do with a LoRA works with both of our forms, or is refused by name."""

import copy
import pickle

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from support import EDITOR, assert_close, copy_task, some_ids, tiny_lm
from transformers import AutoModelForCausalLM, AutoTokenizer

from prisme_hf import PrismeAdapterConfig, PrismeForCausalLM
from prisme_hf.model.versions import CACHE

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


@peft_forms
@torch.no_grad()
def test_a_mixed_batchs_cache_can_be_repeated_and_cut_down(form):
    model = trained(form)
    model.add_adapter("other", config_of(form))
    model.set_adapter("other")
    disturbed(model)
    names = ["other", "default", "other"]
    cache = model(input_ids=IDS[:, :-1], adapter_names=names, use_cache=True)[CACHE]
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 2]))
    step = model(input_ids=IDS[[2, 1], -1:], adapter_names=names[:2], **{CACHE: cache}).logits
    assert_close(step, logits(model, adapter_names=names)[[2, 1], -1:])


def in_eager_attention(model):
    model.set_attn_implementation("eager")
    assert len(model(input_ids=IDS, output_attentions=True).attentions) == 2


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.train()(input_ids=IDS, labels=IDS).loss.backward()
    assert any(weight.grad.any() for weight in model.parameters() if weight.grad is not None)
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    model.eval()


def describing_itself(model):
    trainable = model.num_parameters(only_trainable=True)
    assert 0 < trainable < model.num_parameters() < model.get_memory_footprint()
    assert model.can_generate() and model.dtype == torch.float32 and "Llama" in repr(model)


def in_double_precision(model):
    assert logits(model.double()).dtype == torch.float64
    model.float()


def in_inference_mode(model):
    with torch.inference_mode():
        model.generate(input_ids=IDS[:1], **GREEDY)


ROUND_TRIPS = {
    "attention": in_eager_attention,
    "checkpointing": with_checkpointing,
    "description": describing_itself,
    "inference mode": in_inference_mode,
    "double": in_double_precision,
    "tie_weights": lambda model: model.tie_weights(),
    "state dict": lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
    "embeddings": lambda model: model.set_input_embeddings(model.get_input_embeddings()),
    "get_decoder": lambda model: model.get_decoder()(input_ids=IDS).last_hidden_state,
}


@every_form
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_public_methods_work_and_leave_the_model_as_it_was(form, name):
    model = trained(form)
    logits(model.train())  # an editor takes its inputs' statistics from its first training batch
    expected = logits(model.eval())
    ROUND_TRIPS[name](model)
    assert_close(logits(model), expected)


@every_form
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 2, "top_k": 5},
        {"guidance_scale": 1.5},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"bad_words_ids": [[3]], "suppress_tokens": [4]},
        {"output_hidden_states": True, "output_scores": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_keywords_agree_with_and_without_a_cache(form, options):
    model = trained(form)
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        chosen = GREEDY | options | {"use_cache": use_cache, "return_dict_in_generate": True}
        outputs.append(model.generate(input_ids=IDS[:1], **chosen).sequences)
    assert torch.equal(*outputs)


@peft_forms
def test_the_life_of_several_adapters(form, tmp_path):
    model = trained(form)
    expected = logits(model)
    model.save_pretrained(tmp_path)
    model.load_adapter(tmp_path, "again")
    model.set_adapter("again")
    assert model.get_model_status().available_adapters == ["again", "default"]
    assert model.get_layer_status()[0].active_adapters == ["again"]
    model.delete_adapter("default")
    assert_close(logits(model), expected)
    model.set_requires_grad("again", False)
    assert model.get_nb_trainable_parameters()[0] == 0
    assert_close(logits(model.unload()), logits(tiny_lm()))


@peft_forms
@pytest.mark.parametrize("method", ["DPO", "GRPO"])
def test_trls_preference_and_reward_trainers_change_only_the_adapter(form, method, base, tmp_path):
    rows = [{"prompt": r["prompt"], "chosen": " b", "rejected": " c"} for r in copy_task(4)]
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    settings |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    extras = {}
    if method == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 3}
        extras["reward_funcs"] = lambda completions, **_: [float(len(c)) for c in completions]
    trainer = getattr(trl, f"{method}Trainer")(
        AutoModelForCausalLM.from_pretrained(base),
        args=getattr(trl, f"{method}Config")(str(tmp_path), **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(base),
        peft_config=config_of(form),
        **extras,
    )
    before = logits(trainer.model.eval())
    trainer.train()
    assert not torch.allclose(logits(trainer.model.eval()), before, atol=1e-3)
    with trainer.model.disable_adapter():
        assert_close(logits(trainer.model), logits(AutoModelForCausalLM.from_pretrained(base)))
