import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from support import EDITOR, copy_task, documents, read_jsonl, save_base, write_jsonl
from transformers import AutoModelForCausalLM, pipeline

import prisme_hf
from prisme_hf.inference.loading import load_system
from prisme_hf.runs.folder import Run

CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"  # noqa: E501
QUICK = {"steps": 2, "batch_size": 4, **EDITOR}


def stored(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def compared(base, tmp_path_factory):
    """Two seeds against three rivals, on two splits. Do not change it."""

    def same_length(prediction, reference):
        return len(prediction) == len(reference)

    return prisme_hf.fit(
        base,
        copy_task(60),
        tmp_path_factory.mktemp("compared"),
        eval_data={"near": copy_task(20, seed=1), "far": copy_task(12, seed=2)},
        steps=12,
        batch_size=8,
        learning_rate=0.05,
        seeds=2,
        compare="lora-tuned,recurrent,five-shot",
        metrics=[same_length, prisme_hf.ExactMatch()],
        **EDITOR | {"training_budgets": [2]},
    )


def test_there_are_rows_and_predictions_for_each_seed_system_and_split(compared):
    assert stored(compared.folder / "results.json")["rows"] == compared.rows
    jobs = {("frozen", 1), ("five-shot", 1)}
    jobs |= {(system, seed) for system in ("prisme", "recurrent", "lora-tuned") for seed in (1, 2)}
    assert {(row["system"], row["seed"]) for row in compared.rows} == jobs
    lines = read_jsonl(compared.folder / "predictions.jsonl")
    for row in compared.rows:
        keys = ("system", "router", "budget", "seed", "split")
        own = [line for line in lines if all(line[key] == row[key] for key in keys)]
        assert len(own) == row["items"] == {"near": 20, "far": 12}[row["split"]]
        share = sum(line["prediction"] == line["answer"] for line in own) / len(own)
        lengths = sum(len(line["prediction"]) == len(line["answer"]) for line in own) / len(own)
        assert row["exact_match"] == pytest.approx(share)
        assert row["metrics"] == pytest.approx({"same_length": lengths, "exact_match": share})
    assert len({row["exact_match"] for row in compared.rows}) > 1


def test_the_result_prints_as_the_summary(compared):
    assert str(compared).startswith("Exact match on near (20 rows): ")


def test_differences_are_paired_and_are_in_the_report(compared):
    def mean(system, key):
        rows = [r for r in compared.rows if (r["system"], r["split"]) == (system, "near")]
        values = [r[key] for r in rows if r["router"] in ("value", "none")]
        return sum(values) / len(values)

    near = [c for c in compared.comparisons if (c["router"], c["split"]) == ("value", "near")]
    metrics = {"exact_match", "token_f1", "span_exact_match", "span_f1", "loss", "same_length"}
    assert {c["metric"] for c in near} == metrics
    for c in (c for c in near if c["metric"] != "same_length"):
        expected = mean("prisme", c["metric"]) - mean(c["against"], c["metric"])
        assert c["low"] <= c["mean"] == pytest.approx(expected) and c["mean"] <= c["high"]
    gain = mean("prisme", "exact_match") - mean("lora-tuned", "exact_match")
    assert compared.lora_difference.mean == pytest.approx(gain)
    page = (compared.folder / "report.html").read_text()
    assert compared.lora_difference.format(100) in page
    scores = (100 * mean(system, "exact_match") for system in ("frozen", "prisme"))
    assert "Exact match on near (20 rows): {:.1f} % before, {:.1f} % after".format(*scores) in page


def test_results_say_what_they_were_made_from(compared, prisme, tmp_path, with_figures):
    results = stored(compared.folder / "results.json")
    assert len(results["data_sha256"]) == len(results["backbone"]["sha256"]) == 64
    assert any(version.startswith("transformers 5") for version in results["versions"])
    copy = shutil.copytree(compared.folder, tmp_path / "copy")
    (copy / "results.json").unlink()
    prisme("report", copy)
    assert stored(copy / "results.json") == results
    assert "far" in (copy / "accuracy.svg").read_text()


def test_every_system_is_checked_and_only_lora_is_spared_its_search(compared):
    records = {
        (r["system"], r["seed"]): r for r in stored(compared.folder / "results.json")["systems"]
    }
    tuned = records["lora-tuned", 1]["stages"]["B"]
    assert tuned["learning_rate"] == min(tuned["trials"], key=lambda t: t["loss"])["learning_rate"]
    assert len({trial["loss"] for trial in tuned["trials"]}) == 3
    assert records["lora-tuned", 1]["core_seconds"] == tuned["best"]["core_seconds"]
    editors = [records[system, seed] for system in ("prisme", "recurrent") for seed in (1, 2)]
    # The pointer has every row right at its first check, and so ends there.
    for part, steps in {"B": [4, 8, 12], "pointer": [2]}.items():
        assert all([c["step"] for c in r["stages"][part]["checks"]] == steps for r in editors)
    # The states were computed once, and every editor is charged for them.
    (states,) = {record["stages"]["states"]["core_seconds"] for record in editors}
    assert 0 < states < editors[-1]["core_seconds"] - editors[-1]["stages"]["B"]["core_seconds"]


def test_five_shot_reads_five_training_examples_before_each_prompt(compared, base, tmp_path):
    lines = read_jsonl(compared.folder / "predictions.jsonl")
    losses = [[r["loss"] for r in lines if r["system"] == name] for name in ("frozen", "five-shot")]
    assert len(losses[0]) == len(losses[1]) == 32 and losses[0] != losses[1]
    long = [row | {"prompt": "x " * 12 + row["prompt"]} for row in copy_task(30)]
    with pytest.raises(prisme_hf.PrismeError, match="do not fit the model's context"):
        prisme_hf.fit(base, long, tmp_path / "long", compare="five-shot", **QUICK)
    assert not (tmp_path / "long/seed-1").exists()


def test_fit_learns_compares_and_is_used_by_every_command(prisme, base, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", copy_task(300))
    out = tmp_path / "adapter"
    command = ["fit", "--model", base, "--data", data, "--out", out, "--steps", 100, "--width", 24]
    command += ["--batch-size", 16, "--training-budget", 4]
    outcome = prisme(*command, "--learning-rate", 0.01, "--compare", "lora")
    assert "240 training, 30 held-out, 30 calibration" in outcome.err
    assert "<|endoftext|>]]" in outcome.err
    assert "lora trails PRISME" in outcome.out and "Cost: training took" in outcome.out
    assert "text that the backbone wrote" in " ".join(outcome.out.split())
    *_, forced, dialled, _ = stored(out / "results.json")["cross_entropy"]
    assert forced["budget"] == 8 and forced["mean_actions"] < 0.01 * 8  # the gate is shut
    assert dialled["router"] == "value" and dialled["mean_actions"] < 0.2
    frozen, _, _, at_four, _, _, lora = stored(out / "results.json")["rows"]
    assert frozen["exact_match"] < 0.1 < 0.7 < at_four["exact_match"]
    assert lora["loss"] < frozen["loss"]
    glance, rival = (stored(f / "training.json")["stages"]["B"] for f in (out, out / "lora"))
    assert rival["examples"] >= glance["examples"]  # which may have learned sooner

    assert AutoPeftModelForCausalLM.from_pretrained(out).active_peft_config.router == "value"
    example = copy_task(1)[0]
    assert prisme("generate", out, example["prompt"]).out == example["answer"] + "\n"
    prisme("generate", out, "x", "--budget", "lots", refused="budget 'lots'; choose from: 0, 1")
    prisme("generate", out, "x", "--router", "best", refused="router 'best'; choose from: random")
    prisme("generate", out, "x " * 200, refused="context of 128")
    (tmp_path / "mine.py").write_text("def letters(prediction, reference): return len(reference)")
    flags = ["--budget", 4, "--items", 50, "--metric", f"{tmp_path}/mine.py:letters"]
    prisme("eval", out, "--eval-data", data, *flags, "--json", tmp_path / "e.json")
    (row,) = stored(tmp_path / "e.json")["rows"]
    assert row["exact_match"] > 0.7 and row["metrics"] == {"letters": 1}
    assert "lora" in prisme("eval", out / "lora", "--eval-data", data, "--items", 5).out

    items = read_jsonl(out / "predictions/held_out/items.jsonl")
    right = write_jsonl(tmp_path / "right.jsonl", [i | {"prediction": i["answer"]} for i in items])
    prisme("eval", right, "--run", out, "--name", "perfect")
    assert "perfect" in prisme("report", out).out
    prisme("run", out)
    assert any(Run.open(out).states.glob("*.safetensors"))  # or `run` would compute them again

    weights = (out / "adapter_model.safetensors").read_bytes()
    prisme(*command, "--learning-rate", 0.02, refused="learning_rate is 0.01 there")
    assert "lora trails PRISME" in prisme("fit", "--data", data, "--out", out).out
    assert (out / "adapter_model.safetensors").read_bytes() == weights


@pytest.mark.parametrize("given", ["loaded", "changed", "lora"])
def test_the_adapter_loads_on_the_very_model_that_was_given(base, tmp_path, given):
    model = AutoModelForCausalLM.from_pretrained(base)
    if given == "changed":
        model.model.norm.weight.data[0] += 0.1
    if given == "lora":
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, config)
    ids = torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    out = tmp_path / "out"
    prisme_hf.fit(model, copy_task(20), out, **QUICK)
    assert (out / "base").exists() == (given != "loaded")
    assert torch.equal(model(ids).logits, expected)
    loaded = AutoPeftModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded(ids, budget=0).logits, expected, atol=1e-4, rtol=0)
    if given == "changed":
        model.model.norm.weight.data[0] += 0.1
        with pytest.raises(prisme_hf.PrismeError, match="holds other weights"):
            prisme_hf.fit(model, copy_task(20), out, **QUICK)


def test_training_goes_on_from_an_adapter(compared, base, tmp_path):
    options = {"steps": 2, "learning_rate": 1e-6, "init_from": compared.folder}
    near = copy_task(20, seed=1)
    result = prisme_hf.fit(base, copy_task(30, seed=3), tmp_path / "out", eval_data=near, **options)
    before, after = (
        next(r["loss"] for r in fit.rows if r["budget"] == 2 and r["split"] != "far")
        for fit in (compared, result)
    )
    # The parts are weighed again on the new rows, but their weights have barely moved.
    assert after < 1.1 * before and after < 0.5 * result.rows[0]["loss"]
    old, new = (load_system(fit.folder).editor.state_dict() for fit in (compared, result))
    moved = [name for name in old if not torch.allclose(old[name], new[name], atol=1e-4)]
    assert 0 < len(moved) < len(old) / 3, moved
    with pytest.raises(prisme_hf.PrismeError, match="has width 16, which cannot change"):
        prisme_hf.fit(base, near, tmp_path / "wider", width=24, **options)
    with pytest.raises(ValueError, match="another backbone"):
        prisme_hf.fit(save_base(tmp_path / "gpt2", "gpt2"), near, tmp_path / "wider", **options)
    assert not (tmp_path / "wider").exists()


def test_calibrate_changes_the_gate_the_controller_and_nothing_else(compared, prisme, tmp_path):
    folder = shutil.copytree(compared.folder / "seed-1/prisme", tmp_path / "adapter")
    config = stored(folder / "adapter_config.json")
    uncalibrated = config | {"router": "uniform", "budget": 4, "value_lambda": 99.0}
    (folder / "adapter_config.json").write_text(json.dumps(uncalibrated))
    before = load_system(folder).editor.state_dict()
    data = write_jsonl(tmp_path / "rows.jsonl", copy_task(40, seed=5))
    assert "Saved in" in prisme("calibrate", folder, "--data", data, "--steps", 20).out
    system = load_system(folder)
    changed = {
        name for name, new in system.editor.state_dict().items() if not new.equal(before[name])
    }
    assert {name.partition(".")[0] for name in changed} == {"controller", "relevance"}
    assert system.dial() == ("value", 8) and system.model.config.value_lambda < 99
    assert stored(folder / "adapter_config.json")["stop_token_ids"] == config["stop_token_ids"]
    assert {row["router"] for row in stored(folder / "scores.json")["rows"]} == {"uniform"}
    kept = load_system(folder / "earlier/1")
    assert kept.dial() == ("uniform", 4)
    torch.testing.assert_close(kept.editor.state_dict(), before, atol=0, rtol=0)


def test_worked_solutions_through_a_chat_template(tmp_path):
    """The reference's working differs from what is trained, so only the pattern can match them."""
    base = save_base(tmp_path / "base", "gpt2", CHAT)

    def chats(rows, working):
        return [
            {
                "messages": [
                    {"role": "user", "content": row["prompt"]},
                    {"role": "assistant", "content": f"{working}\n#### 7"},
                ]
            }
            for row in rows
        ]

    options = {"steps": 40, "batch_size": 8, "learning_rate": 0.03, "answer_pattern": "####"}
    held_out = chats(copy_task(6, seed=1), "Another way of putting it")
    result = prisme_hf.fit(
        base, chats(copy_task(30), "So"), tmp_path / "out", eval_data=held_out, states_cap_gb=0,
        **options, **EDITOR,
    )  # fmt: skip
    frozen, *_, at_eight, _ = ((row["exact_match"], row["cut_short"]) for row in result.rows)
    assert frozen == (0, 1) and at_eight == (1, 0)
    system = load_system(tmp_path / "out")
    assert system.prompting.chat and system.prompting.answer_pattern == "####"
    assert system.tokenizer.decode(system.prompting.stop_token_ids[:1]) == "<end>"
    assert "import prisme_hf" in (tmp_path / "out/README.md").read_text()
    stock = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    ask = pipeline("text-generation", stock, tokenizer=system.tokenizer, do_sample=False)
    (reply,) = ask(held_out[0]["messages"][:1], max_new_tokens=20, budget=8, router="uniform")
    assert reply["generated_text"][-1]["content"] == "So\n#### 7"
    assert "".join(prisme_hf.trace(tmp_path / "out", "Hi").prompt) == "user: Hi<end>assistant: "


def test_plain_text_is_scored_by_its_loss_and_bfloat16_trains(base, tmp_path):
    rows = [{"text": text[:60]} for text in documents(40)]
    options = {"steps": 30, "batch_size": 8, "learning_rate": 0.02, "lora_learning_rate": 0.02}
    result = prisme_hf.fit(
        base, rows, tmp_path, compare="lora", dtype="bfloat16", **options, **EDITOR
    )
    frozen, _, _, at_four, _, value, lora = result.rows
    assert frozen["exact_match"] is None
    assert max(at_four["loss"], lora["loss"]) < 0.9 * frozen["loss"]
    assert result.lora_difference.mean == pytest.approx(value["loss"] - lora["loss"])


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([*copy_task(20), {"prompt": "x"}], [], "rows.jsonl, line 21"),
        (copy_task(3), [], "at least 8"),
        (copy_task(20), ["--answer-pattern", "("], "neither a regular expression"),
        (copy_task(20), ["--compare", "lora,lore"], "'lore'; choose from: continued"),
        (copy_task(20), ["--compare", "matched"], "no matched decoder"),
        (copy_task(20), ["--steps", 0], "--steps"),
        (copy_task(20), ["--seeds", 0], "from 1 to 100"),
        (copy_task(20), ["--dtype", "int3"], "choose from: float32, bfloat16, int8, int4"),
        (copy_task(20), ["--metric", "absent.py:score"], "no function 'score'"),
        (copy_task(20), ["--data", "suite:dev_iid"], "cannot be trained or calibrated on"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(prisme, tmp_path, rows, flags, message):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    places = ["--model", tmp_path / "absent", "--data", data, "--out", tmp_path / "out"]
    prisme("fit", *places, *flags, refused=message)
    assert not (tmp_path / "out").exists()


def test_a_long_example_is_reported_and_other_files_are_kept(prisme, base, tmp_path):
    rows = [*copy_task(20), {"prompt": "x " * 200, "answer": "y"}]
    command = ["fit", "--model", base, "--data", write_jsonl(tmp_path / "rows.jsonl", rows)]
    prisme(*command, "--out", tmp_path / "out", refused="line 21: 203 tokens do not fit")
    prisme(*command, "--out", tmp_path, "--max-examples", 20, refused="already holds other files")
