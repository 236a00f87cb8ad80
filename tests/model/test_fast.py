import copy
import shutil

import pytest
import torch
from support import assert_close, randomised, some_ids, tiny_lm
from torch._dynamo.utils import counters

from prisme_hf.model import compiling, static
from prisme_hf.model.compiling import Compiled
from prisme_hf.model.versions import CACHE


def decode(model, length, **dial):
    """Each step's logits."""
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(some_ids(1, length, seed=length), **options, **dial).logits)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(Compiled, "failure", None)
    torch.compiler.reset()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_gives_the_stock_logits_and_compiles_once(monkeypatch):
    monkeypatch.setattr(static, "_SPARE_COLUMNS", 3)  # so that the cache outgrows its buffer
    monkeypatch.setattr(compiling, "_LARGE", 2048)  # so that the head's product is split
    model = randomised(tiny_lm(num_hidden_layers=1))
    cases = [
        (9, 8, "value"),
        (9, 2, "uniform"),
        (5, 1, "random"),
        (300, 8, "uniform"),
        (4, 3, "value"),
        (150, 8, "value"),
        (16, 0, "uniform"),
        (1, 3, "entropy"),
    ]
    stock = [
        decode(model, length, budget=budget, router=router) for length, budget, router in cases
    ]
    model.set_fast_path()
    graphs = [counters["stats"]["unique_graphs"]]
    for (length, budget, router), expected in zip(cases, stock, strict=True):
        assert_close(decode(model, length, budget=budget, router=router), expected)
        graphs.append(counters["stats"]["unique_graphs"])
    assert Compiled.failure is None
    assert graphs[0] < graphs[1] < graphs[2] == graphs[-1]
    batch = model.generate(some_ids(3, 6), max_new_tokens=3)
    assert torch.equal(batch, model.set_fast_path(False).generate(some_ids(3, 6), max_new_tokens=3))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@torch.no_grad()
def test_caches_that_share_their_past_go_on_apart(monkeypatch, architecture):
    monkeypatch.setattr(Compiled, "failure", "not compiled, to be quick")
    model, ids = randomised(tiny_lm(architecture)).set_fast_path(), some_ids(1, 12)
    first = model(ids[:, :9], use_cache=True)[CACHE]
    model(ids[:, 9:10], **{CACHE: first})
    second, third = copy.copy(first), copy.deepcopy(first)
    second.layers = [copy.copy(layer) for layer in first.layers]
    for cache in (first, third):
        model(ids[:, 10:11], **{CACHE: cache})
    model(ids[:, :1], **{CACHE: second})
    for cache in (first, third):
        assert_close(model(ids[:, 11:], **{CACHE: cache}).logits, model(ids).logits[:, -1:])


def test_without_a_compiler_it_says_so_and_decodes_as_usual():
    model = randomised(tiny_lm("gpt2", num_hidden_layers=1))
    expected = decode(model, 8)
    missing = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(missing), pytest.warns(UserWarning, match="no fast path"):
        assert_close(decode(model.set_fast_path(), 8), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_gives_the_stock_tokens():
    model, ids = randomised(tiny_lm()).cuda(), some_ids(1, 9).cuda()
    expected = model.generate(ids, max_new_tokens=5)
    assert torch.equal(model.set_fast_path().generate(ids, max_new_tokens=5), expected)
