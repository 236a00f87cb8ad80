"""The benchmark of default settings, on a tiny model and rows in the panel's forms."""

from importlib import import_module

import pytest
from support import ROOT, save_base, write_jsonl
from transformers import AutoConfig

from prisme_hf.storage import read_json

CHAT = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture
def measure(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")

    def call(command, model, form):
        prompts = [form.format(f"{n} {('red', 'blue')[n % 2]}") for n in range(34)]
        rows = [{"prompt": p, "answer": ("even", "odd")[n % 2]} for n, p in enumerate(prompts)]
        write_jsonl(tmp_path / "train.jsonl", rows[:30])
        write_jsonl(tmp_path / "dev.jsonl", rows[30:])
        options = f"--model {model} --rows 30 --items 3 --steps 2"
        folders = f"--out {tmp_path / 'runs'} --results {tmp_path}"
        monkeypatch.setattr(
            "sys.argv", f"defaults {command} {tmp_path} {options} {folders}".split()
        )
        import_module("defaults").main()
        return read_json(tmp_path / f"{command}-30.json")["scores"]

    return call


def test_conversations(measure, tmp_path):
    model = save_base(tmp_path / "base", chat_template=CHAT)
    AutoConfig.from_pretrained(model, max_position_embeddings=512).save_pretrained(model)
    form = "Guest: {}\nThe time:"
    scores = measure("other-requests", model, form)
    assert [kind["requests"] for kind in scores["unrelated"].values()] == [3, 3, 3]
    assert [kind["items"] for kind in scores["task"].values()] == [3, 3]
    scores = measure("later-turns", model, form)
    assert len(scores) == 4


def test_labels(measure, base):
    pytest.importorskip("sklearn")
    scores = measure("labels", base, "Message: It is {}\nIntent:")
    assert scores["endings"]["line break"]["difference"] == 0
    assert scores["tf_idf"]["exact_match"] == 1  # a colour gives each answer away
