"""Tiny models, tiny data and ways to call the command line."""

import copy
import json
import os
import random
import socket
import subprocess
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from prisme_hf import PrismeForCausalLM, to_adapter
from prisme_hf.cli import app
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.model.span_probe import ANY_TOKEN
from prisme_hf.suite.generate import generate_splits
from prisme_hf.suite.splits import SuiteSpec
from prisme_hf.training.states import weights_digest

ROOT = Path(__file__).parents[1]
ROUTERS = ("random", "uniform", "fixed", "entropy", "norm", "value")
EDITOR = {"width": 16, "heads": 2, "head_size": 8, "controller_size": 16, "code_size": 16}
EDITOR |= {"mark_size": 8}
# Other streams than suite v1's, so that no test ever sees one of its test items.
SMALL_SUITE = SuiteSpec(
    train_items=600, calibration_items=20, regime_items=20,
    train_seed=101, dev_seed=102, calibration_seed=103, test_seed=109,
)  # fmt: skip
SMALL_RUN = ["smoke", "systems=[frozen,prisme]", "evaluation.regimes=[iid]"]
SMALL_RUN += ["evaluation.latency_items=0", "backbone_training.steps=8", "adapter_training.steps=4"]
SMALL_RUN += ["data.adapter_items=64", "data.controller_items=16", "evaluation.oracle1_items=0"]
SMALL_RUN += ["evaluation.items=6", "evaluation.selection_items=6", "evaluation.adaptive=[value]"]

_THRESHOLD_NAMES = {
    "entropy": "entropy_threshold",
    "norm": "norm_threshold",
    "value": "value_lambda",
}
_FOUND_THRESHOLDS = {}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "llama": _GROUPED,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | {"sliding_window": 4, "final_logit_softcapping": 3.0},
}


def tiny_lm(architecture="llama", seed=0, vocab_size=64, **settings):
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    settings = shape | tokens | ARCHITECTURES.get(architecture, {}) | settings
    config = AutoConfig.for_model(
        architecture, vocab_size=vocab_size, initializer_range=0.2, **settings
    )
    return AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def randomised(lm, form="model", tuned=tuple(_THRESHOLD_NAMES), points=False, **settings):
    """No weight is left at zero, and each `tuned` router stops some tokens and not others."""
    model = PrismeForCausalLM.from_backbone(lm, **EDITOR | settings)
    if settings.get("looks_back", True):
        model.editor.expect_prose()
    if points:
        _add_pointer(model.editor)
    for tensor in model.editor.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(0.15 * torch.randn_like(tensor))
    model.editor.relevance.weight.mul_(0.1)  # the gate is often only ajar, but never shut
    model.editor.relevance.bias.zero_()
    # The search is most of the time, and many tests ask for the very same model.
    identity = (weights_digest(model), model.config.to_json_string())
    for router in tuned:
        if (identity, router) not in _FOUND_THRESHOLDS:
            _FOUND_THRESHOLDS[identity, router] = _threshold(model, router)
        model.config.update({_THRESHOLD_NAMES[router]: _FOUND_THRESHOLDS[identity, router]})
    return model if form == "model" else to_adapter(model)


def _add_pointer(editor):
    """Every fourth token is a cue, and checksums are few, so answers are often under way."""
    probe = editor.expect_spans(64)
    probe.facts.random_(2)
    probe.facts[0].random_(4)
    probe.facts[1].random_(64)
    probe.cues.fill_(ANY_TOKEN)
    probe.cues[:, 0] = torch.arange(0, 64, 4)
    probe.listed_ids[:3] = torch.tensor([1, 2, 3])


def _threshold(model, router):
    """At which the router takes about half of its budget."""
    low, high = -8.0, 8.0
    for _ in range(9):
        model.config.update({_THRESHOLD_NAMES[router]: (middle := (low + high) / 2)})
        taken = model(some_ids(4, 12), budget=8, router=router).actions_taken.float().mean()
        low, high = (middle, high) if taken > 3.5 else (low, middle)
    return middle


def some_ids(*shape, seed=0):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(seed))


def assert_close(a, b):
    torch.testing.assert_close(a, b, atol=3e-4, rtol=1e-3)


@cache
def suite_items():
    return next(generate_splits(SMALL_SUITE)).items


@cache
def _trained_tokenizer():
    return train_tokenizer([item["prompt"] + item["answer"] for item in suite_items()], 500)


def small_tokenizer():
    """A copy, which the caller may change."""
    return copy.deepcopy(_trained_tokenizer())


def save_base(folder, architecture="llama", chat_template=None):
    """A model and tokenizer as a user would have them."""
    tokenizer = small_tokenizer()
    if chat_template:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
        tokenizer.chat_template = chat_template
    lm = tiny_lm(
        architecture, vocab_size=len(tokenizer), eos_token_id=0, max_position_embeddings=128
    )
    lm.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chain_stories(count, seed, links=(2,)):
    """Two chains of so many links. Without following one, an answer is a guess between two ends."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        size = 1 + rng.choice(links)
        names = rng.sample("BCDFGHJKLMNP", 2 * size)
        pairs = [*pairwise(names[:size]), *pairwise(names[size:])]
        facts = "".join(f" {a} {b}." for a, b in rng.sample(pairs, len(pairs)))
        rows.append({"prompt": f"Facts:{facts} {names[0]}?", "answer": f" {names[size - 1]}"})
    return rows


def copy_task(count, seed=0):
    """Rows whose answer is in the prompt, which an editor learns in a few steps."""
    rng = random.Random(seed)
    names = [rng.sample("bcdefghjkmnpqrstuvwxyz", 4) for _ in range(count)]
    return [
        {"prompt": f"Code: {a} {b} {c}; print {d}. Answer:", "answer": d} for a, b, c, d in names
    ]


def documents(count, seed=0):
    rng = random.Random(seed)
    words = [
        "the",
        "river",
        "turns",
        "north",
        "café",
        "of",
        "12",
        "stones",
        "and",
        "rain",
        "falls.",
    ]
    return [" ".join(rng.choices(words, k=rng.randint(30, 60))) for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def flags_of(name):
    command = typer.main.get_command(app)
    for word in name.split():
        command = command.commands[word]
    return [
        flag
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    ]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, cwd=None, **environment):
    """Another Python process."""
    path = os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests"))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | environment
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def run_program(program, **options):
    """What it prints, in a new process. Collecting garbage would be a fifth of the imports."""
    return finish(start("-c", f"import gc; gc.disable()\n{program}", **options))


def finish(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
