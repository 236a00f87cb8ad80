import json

import pytest
from peft import AutoPeftModelForCausalLM
from support import EDITOR, copy_task, documents, save_base, write_jsonl

import prisme_hf
from prisme_hf.evaluation.system import load_system

CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"  # noqa: E501


def test_fit_learns_compares_and_is_used_by_every_command(prisme, base, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", copy_task(300)), tmp_path / "adapter"
    command = ["fit", "--model", base, "--data", data, "--out", out, "--steps", 100, "--width", 24]
    outcome = prisme(*command, "--learning-rate", 0.01, "--compare", "lora")
    assert "210 training, 30 held-out, 30 calibration, 30 controller" in outcome.err
    assert (
        "<|endoftext|>]]" in outcome.err
        and "minus LoRA" in outcome.out
        and "lora trained in" in outcome.out
    )
    rows = {
        (r["system"], r["budget"], r["router"]): r
        for r in json.loads((out / "results.json").read_text())["rows"]
    }
    assert (
        rows["frozen", 0, "none"]["exact_match"]
        < 0.1
        < 0.7
        < rows["prisme", 4, "uniform"]["exact_match"]
    )
    assert rows["lora", 0, "none"]["loss"] < rows["frozen", 0, "none"]["loss"]

    assert AutoPeftModelForCausalLM.from_pretrained(out).active_peft_config.router == "value"
    example = copy_task(1)[0]
    assert prisme("generate", out, example["prompt"]).out == example["answer"] + "\n"
    prisme("generate", out, "x", "--budget", "lots", refused="budget 'lots'; choose from: 0, 1")
    prisme("generate", out, "x", "--router", "best", refused="router 'best'; choose from: random")
    prisme("generate", out, "x " * 200, refused="context of 128")
    prisme(
        "eval",
        out,
        "--eval-data",
        data,
        "--budget",
        4,
        "--items",
        50,
        "--json",
        tmp_path / "e.json",
    )
    assert json.loads((tmp_path / "e.json").read_text())["rows"][0]["exact_match"] > 0.7
    assert "lora" in prisme("eval", out / "lora", "--eval-data", data, "--items", 5).out

    weights = (out / "adapter_model.safetensors").read_bytes()
    prisme(*command, refused="other training settings")
    prisme(*command, "--learning-rate", 0.01)
    assert (out / "adapter_model.safetensors").read_bytes() == weights


def test_worked_solutions_through_a_chat_template(prisme, tmp_path):
    base = save_base(tmp_path / "base", "gpt2", CHAT)
    turns = [
        (row["prompt"], f"It is {row['answer']}.\n#### {row['answer']}") for row in copy_task(30)
    ]
    rows = [
        {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in turns
    ]
    options = {"steps": 2, "answer_pattern": "####", "max_new_tokens": 3, "states_cap_gb": 0}
    result = prisme_hf.fit(
        base, rows[:24], tmp_path / "out", eval_data=rows[24:], **options, **EDITOR
    )
    assert {(row["items"], row["cut_short"], row["exact_match"]) for row in result.rows} == {
        (6, 1, 0)
    }
    system = load_system(tmp_path / "out")
    assert system.prompting.chat and system.prompting.answer_pattern == "####"
    assert system.tokenizer.decode(system.prompting.stop_token_ids[:1]) == "<end>"
    assert "".join(prisme_hf.trace(tmp_path / "out", "Hi").prompt) == "user: Hi<end>assistant: "


def test_plain_text_is_scored_by_its_loss(base, tmp_path):
    rows = [{"text": text[:60]} for text in documents(40)]
    result = prisme_hf.fit(
        base, rows, tmp_path, steps=30, batch_size=8, learning_rate=0.02, **EDITOR
    )
    assert (
        result.rows[0]["exact_match"] is None
        and result.rows[3]["loss"] < 0.8 * result.rows[0]["loss"]
    )


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([*copy_task(20), {"prompt": "x"}], [], "rows.jsonl, line 21"),
        (copy_task(3), [], "at least 8"),
        (copy_task(20), ["--answer-pattern", "("], "neither a regular expression"),
        (copy_task(20), ["--compare", "dora"], "choose from: lora"),
        (copy_task(20), ["--steps", 0], "steps"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(prisme, tmp_path, rows, flags, message):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    prisme(
        "fit",
        "--model",
        tmp_path / "absent",
        "--data",
        data,
        "--out",
        tmp_path / "out",
        *flags,
        refused=message,
    )
    assert not (tmp_path / "out").exists()


def test_a_long_example_is_reported_and_other_files_are_kept(prisme, base, tmp_path):
    data = write_jsonl(
        tmp_path / "rows.jsonl", [*copy_task(20), {"prompt": "x " * 200, "answer": "y"}]
    )
    command = ["fit", "--model", base, "--data", data, "--out"]
    prisme(*command, tmp_path / "out", refused="line 21: 203 tokens do not fit")
    prisme(*command, tmp_path, refused="already holds other files")
