"""Other people's trainers and harnesses."""

import datasets
import pytest
import torch
import yaml
from peft import get_peft_model
from support import EDITOR, copy_task, randomised, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from prisme_hf import PrismeAdapterConfig, PrismeForCausalLM, to_adapter

TRAINING = {"max_steps": 30, "learning_rate": 0.02, "logging_steps": 10, "use_cpu": True}
TRAINING |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
ROWS = [{"prompt": row["prompt"], "completion": f" {row['answer']}"} for row in copy_task(240)]


def assert_really_trains(trainer):
    before = {name: weight.detach().clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    moved = [
        n for n, weight in trainer.model.named_parameters() if not torch.equal(weight, before[n])
    ]
    assert any("query" in name for name in moved) and all("editor" in name for name in moved)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_the_transformers_trainer(base, tmp_path, form):
    lm, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    model = (
        PrismeForCausalLM.from_backbone(lm, **EDITOR)
        if form == "model"
        else get_peft_model(lm, PrismeAdapterConfig(**EDITOR))
    )
    rows = [
        {"input_ids": ids, "labels": ids}
        for ids in tokenizer([r["prompt"] for r in ROWS]).input_ids
    ]
    assert_really_trains(
        Trainer(model, TrainingArguments(tmp_path, **TRAINING), train_dataset=rows)
    )


def test_trl(base, tmp_path):
    trl = pytest.importorskip("trl")
    arguments, rows = (
        trl.SFTConfig(tmp_path, bf16=False, **TRAINING),
        datasets.Dataset.from_list(ROWS),
    )
    config = PrismeAdapterConfig(**EDITOR)
    assert_really_trains(
        trl.SFTTrainer(str(base), arguments, train_dataset=rows, peft_config=config)
    )


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_lm_eval_scores_at_a_chosen_budget(base, tmp_path, form):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    model, tokenizer = (
        randomised(AutoModelForCausalLM.from_pretrained(base), tuned=()),
        AutoTokenizer.from_pretrained(base),
    )
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(write_jsonl(tmp_path / "rows.jsonl", ROWS[:3]))}
        },
        "test_split": "test",
        "doc_to_text": "prompt",
        "doc_to_target": "completion",
    }
    generation = {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
    }
    for name, task in (("likely", {"output_type": "loglikelihood"}), ("free", generation)):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(common | task | {"task": name}))
    tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def responses(arguments):
        results = lm_eval.simple_evaluate(
            "hf",
            arguments,
            tasks=["likely", "free"],
            task_manager=tasks,
            device="cpu",
            bootstrap_iters=0,
        )
        return {
            name: [sample["resps"] for sample in samples]
            for name, samples in results["samples"].items()
        }

    def at(budget):
        folder = tmp_path / f"budget-{budget}"
        if form == "adapter":  # lm-eval hands its arguments to the base model only
            model.config.budget = budget
            to_adapter(model).save_pretrained(folder)
            return responses(f"pretrained={base},peft={folder}")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return responses(f"pretrained={folder},budget={budget}")

    plain, thought = responses(f"pretrained={base}"), at(5)
    assert at(0) == plain
    assert thought["likely"] != plain["likely"] and thought["free"] != plain["free"]
