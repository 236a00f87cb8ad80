import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.constants import HF_HUB_CACHE
from peft import AutoPeftModelForCausalLM, LoraConfig, PromptTuningConfig, get_peft_model
from support import assert_close, copy_task, small_tokenizer, some_ids
from transformers import AutoModelForCausalLM

from prisme_hf import PrismeAdapterConfig, PrismeError, fit
from prisme_hf.data.prompting import Prompting
from prisme_hf.fitting.backbone import find_base
from prisme_hf.inference.loading import load_system, read_lm


def test_a_lora_that_added_tokens_is_the_model_that_peft_loads(base, tmp_path):
    """As a model to ask, and as a fit's backbone. Its base has settings that cannot be saved."""
    base = shutil.copytree(base, tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.7}))
    tokenizer = small_tokenizer()
    tokenizer.add_tokens(["<new>"])
    lm = AutoModelForCausalLM.from_pretrained(base)
    lm.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    whole = ["embed_tokens", "lm_head"]
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=whole)
    get_peft_model(lm, config).save_pretrained(lora := tmp_path / "lora")
    tokenizer.save_pretrained(lora)
    ids = torch.cat([some_ids(1, 5), torch.tensor([[len(tokenizer) - 1]])], 1)
    expected = AutoPeftModelForCausalLM.from_pretrained(lora)(ids).logits
    assert_close(load_system(lora).model(ids).logits, expected)
    fit(lora, copy_task(12), out := tmp_path / "out", steps=1, max_new_tokens=1, width=16)
    assert_close(load_system(out).model(ids, budget=0).logits, expected)
    assert read_lm(out / "base").generation_config.temperature == 0.7


@pytest.mark.parametrize(
    "config",
    [
        PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]),
    ],
    ids=["prompt", "activated"],
)
def test_an_adapter_that_needs_pefts_forward_is_refused(base, tmp_path, config):
    get_peft_model(read_lm(base), config).save_pretrained(tmp_path)
    with pytest.raises(PrismeError, match="cannot be the model here"):
        load_system(tmp_path)


def test_an_adapter_gets_the_dtype_that_it_was_trained_on(base, tmp_path):
    get_peft_model(read_lm(base), PrismeAdapterConfig(width=16)).save_pretrained(tmp_path)
    Prompting(stop_token_ids=(0,), dtype="bfloat16").save(tmp_path)
    assert load_system(tmp_path).backbone.dtype == torch.bfloat16
    assert load_system(tmp_path, "float32").backbone.dtype == torch.float32


def test_a_pickle_is_never_read(base, tmp_path):
    lm = read_lm(base)
    lm.config.save_pretrained(tmp_path / "model")
    torch.save(lm.state_dict(), tmp_path / "model/pytorch_model.bin")
    adapted = get_peft_model(lm, LoraConfig(task_type="CAUSAL_LM"))
    adapted.save_pretrained(tmp_path / "lora", safe_serialization=False)
    with pytest.raises(OSError, match="safetensors"):
        read_lm(tmp_path / "model")
    with pytest.raises(PrismeError, match="no pickle is loaded"):
        find_base(tmp_path / "lora", None, tmp_path / "out")


def downloaded(folder, name, without=()):
    """The Hub's cache, as if a folder's files had been fetched one by one."""
    repository = Path(HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    commit = "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit, ignore=lambda *_: without)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    return name


def test_offline_an_adapter_loads_whole_or_is_refused(base, tmp_path, monkeypatch):
    lm = read_lm(downloaded(base, "owner/base"))
    get_peft_model(lm, PrismeAdapterConfig(width=16)).save_pretrained(folder := tmp_path / "a")
    small_tokenizer().save_pretrained(folder)
    Prompting(stop_token_ids=(0,), separator=" =").save(folder)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner").mkdir()  # as `--local-dir owner/other` leaves
    assert load_system(downloaded(folder, "owner/whole")).prompting.separator == " ="
    assert not load_system("owner/base").prompting.separator
    for file in ("prompting.json", "tokenizer_config.json"):
        with pytest.raises(PrismeError, match=f"{file} of .* could not be fetched"):
            load_system(downloaded(folder, f"owner/no-{file}", without=[file]))
    with pytest.raises(PrismeError, match="is not a model's folder"):
        load_system("owner/mistyped")
