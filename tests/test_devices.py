"""Every stage, router and form of generation on a device: a stand-in, and a GPU if there is one."""

from contextlib import nullcontext

import pytest
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from second_device import DEVICE, SecondDevice
from support import EDITOR, ROUTERS, copy_task, randomised, some_ids, tiny_lm

import prisme_hf
from prisme_hf.config.loading import load_config
from prisme_hf.inference.loading import load_system
from prisme_hf.runs.run import run_study

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=[needs_gpu, pytest.mark.gpu])])
def device(request, monkeypatch):
    """The process's own device, from here to the end of the test."""
    is_real = request.param == "gpu"
    chosen = torch.device("cuda", 0) if is_real else DEVICE
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(chosen))
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the stand-in belongs to one thread
    AcceleratorState._reset_state(reset_partial_state=True)
    with nullcontext() if is_real else SecondDevice():
        assert PartialState().device == chosen
        yield chosen
    AcceleratorState._reset_state(reset_partial_state=True)


def generate(model, ids, tokens=3, **options):
    ids = ids.to(model.device)
    options = {"max_new_tokens": tokens, "do_sample": False} | options
    return model.generate(input_ids=ids, attention_mask=(ids > 0).long(), **options).tolist()


def test_the_stand_in_refuses_what_a_gpu_refuses():
    with SecondDevice() as watch:
        host = torch.arange(3)
        there = host.to(DEVICE)
        assert (there[host] * host[1]).device == DEVICE != host.device and not watch.waits
        for mixed in (lambda: there + host, lambda: host[there], lambda: torch.cat([host, there])):
            with pytest.raises(RuntimeError, match="two devices"):
                mixed()
        assert there[there > 1].cpu().tolist() == [2] and watch.waits == 2


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_generation_gives_the_tokens_that_a_cpu_gives(device, form):
    one = some_ids(1, 9).repeat(1, 2)
    padded = some_ids(2, 9).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
    routers = ROUTERS if form == "model" else ["value"]
    ways = [(ids, {"router": router}) for ids in (one, padded) for router in routers]
    ways += [(padded, {"num_beams": 2}), (one, {"prompt_lookup_num_tokens": 3})]
    ways += [(one, {"use_cache": False}), (one, {"prefill_chunk_size": 5})]
    ways += [(one, {"cache_implementation": "static", "disable_compile": True})]
    model = randomised(tiny_lm(), form)
    expected = [generate(model, ids, budget=3, **options) for ids, options in ways]
    model.to(device)
    assert [generate(model, ids, budget=3, **options) for ids, options in ways] == expected


@pytest.mark.parametrize(("router", "added"), [("uniform", 0), ("random", 0), ("value", 1)])
def test_how_often_thinking_makes_the_host_wait(router, added):
    def per_token(model, **dial):
        counts = []
        for tokens in (2, 6):  # the difference leaves the prompt out
            with SecondDevice() as watch:
                generate(model.to(DEVICE), some_ids(1, 9), tokens, **dial)
            counts.append(watch.waits)
        return (counts[1] - counts[0]) / 4

    bare = per_token(tiny_lm())
    assert bare and per_token(randomised(tiny_lm()), budget=8, router=router) == bare + added


def test_every_stage_of_a_study(device, tmp_path):
    short = [f"{stage}_training.steps=2" for stage in ("backbone", "adapter", "controller")]
    short += ["evaluation.items=3", "evaluation.selection_items=3", "evaluation.budgets=[2]"]
    short += ["evaluation.oracle1_items=1", "evaluation.latency_items=1", "data.controller_items=8"]
    short += ["evaluation.schedules=[uniform]", "evaluation.regimes=[iid]"]
    report = run_study(load_config("smoke", short), tmp_path)
    assert {row["router"] for row in report.results["rows"]} >= {"entropy", "norm", "value"}
    assert load_system(tmp_path / "seed-1/prisme").model.device == device


def test_a_fit_and_what_follows_it(device, base, tmp_path):
    options = {"steps": 2, "batch_size": 4, "max_new_tokens": 2, **EDITOR}
    result = prisme_hf.fit(base, copy_task(20), tmp_path, compare="lora", **options)
    assert {row["system"] for row in result.rows} == {"frozen", "prisme", "lora"}
    assert len(prisme_hf.predict(tmp_path, copy_task(3))) == 3
    assert prisme_hf.trace(tmp_path, "Code: x", budget=2, router="uniform").tokens[0].actions


@needs_gpu
@pytest.mark.gpu
def test_a_gpus_fast_path_gives_the_stock_paths_tokens():
    model = randomised(tiny_lm()).cuda()
    expected = generate(model, some_ids(1, 9), budget=4)
    assert generate(model.set_fast_path(), some_ids(1, 9), budget=4) == expected
