"""What an adapter does to requests that are not its task's."""

import shutil
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from support import EDITOR, ROOT, copy_task

import prisme_hf
from prisme_hf.data.generated_negatives import packaged_lines
from prisme_hf.evaluation.unrelated import (
    ANSWER_TOKENS,
    REQUESTS,
    answer_unrelated,
    count_unchanged,
)
from prisme_hf.inference.loading import load_system
from prisme_hf.storage import read_json


def fit(base, out):
    options = {"steps": 9, "batch_size": 8, "max_new_tokens": 2, "lora_learning_rate": 0.05}
    prisme_hf.fit(base, copy_task(30), out, compare="lora,five-shot", **options | EDITOR)
    return read_json(out / "results.json")


@pytest.fixture(scope="module")
def fitted(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("fitted")
    fit(base, out)
    return out


def test_the_requests_are_not_those_that_the_gate_trains_against():
    trained = set(packaged_lines("requests.txt"))
    held_out = set(packaged_lines("unrelated_requests.txt"))
    assert len(held_out) == REQUESTS and not held_out & trained


def test_a_fit_reports_the_share_beside_each_trained_rivals(fitted):
    results = read_json(fitted / "results.json")
    ours, lora = results["unrelated_requests"]
    assert (ours["system"], lora["system"], lora["requests"]) == ("prisme", "lora", 4)
    system = load_system(fitted)
    own, backbones = answer_unrelated([system, replace(system, model=system.backbone)], 4)
    (loras,) = answer_unrelated([load_system(fitted / "lora")], 4)
    assert ours["unchanged"] == count_unchanged(own, backbones)
    assert lora["unchanged"] == count_unchanged(loras, backbones) < 4
    (line,) = (line for line in results["headline"] if line.startswith("Other requests: of 4 "))
    assert line.endswith(f"{100 * ours['share']:.1f} % (lora: {100 * lora['share']:.1f} %).")


def test_an_earlier_fit_is_reported_without_them_and_gains_them(fitted, base, prisme, tmp_path):
    out = shutil.copytree(fitted, tmp_path / "out")
    shutil.rmtree(out / "predictions" / "unrelated_requests")
    assert "Other requests" not in prisme("report", out).out
    expected = read_json(fitted / "results.json")["unrelated_requests"]
    assert fit(base, out)["unrelated_requests"] == expected


@pytest.mark.parametrize("is_open", [True, False])
@torch.no_grad()
def test_labels_bind_an_editor_whose_gate_is_open_and_no_other_model(fitted, is_open):
    system = load_system(fitted)
    system = replace(system, prompting=replace(system.prompting, labels=(" b", " c"), spans=False))
    system.editor.relevance.weight.zero_()
    system.editor.relevance.bias.fill_(9 if is_open else -9)
    own, backbones = answer_unrelated([system, replace(system, model=system.backbone)], 3)
    assert max(map(len, backbones)) == ANSWER_TOKENS
    assert count_unchanged(own, backbones) == (0 if is_open else 3)
    assert all(system.decode(ids[:-1]) in (" b", " c") for ids in own) == is_open


def test_the_benchmark_asks_all_of_them(fitted, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    monkeypatch.setattr("sys.argv", ["", str(fitted), str(fitted / "lora")])
    import_module("unrelated_requests").main()
    assert capsys.readouterr().out.count(f" of {REQUESTS} |") == 2
