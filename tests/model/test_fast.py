import shutil

import pytest
import torch
from support import randomised, some_ids, tiny_lm
from torch._dynamo.utils import counters

from prisme_hf.model.fast import Compiled


def decode(model, length, **dial):
    return model.generate(some_ids(1, length, seed=length), max_new_tokens=5, **dial)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(Compiled, "failure", None)
    torch.compiler.reset()


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_gives_the_stock_tokens_and_compiles_once():
    model = randomised(tiny_lm(num_hidden_layers=1))
    cases = [
        (9, 8, "value"),
        (5, 1, "random"),
        (30, 8, "uniform"),
        (16, 0, "uniform"),
        (1, 3, "entropy"),
    ]
    stock = [
        decode(model, length, budget=budget, router=router) for length, budget, router in cases
    ]
    model.set_fast_path()
    graphs = [counters["stats"]["unique_graphs"]]
    for (length, budget, router), expected in zip(cases, stock, strict=True):
        assert torch.equal(decode(model, length, budget=budget, router=router), expected)
        graphs.append(counters["stats"]["unique_graphs"])
    assert Compiled.failure is None
    assert graphs[0] < graphs[1] == graphs[-1]
    batch = model.generate(some_ids(3, 6), max_new_tokens=3)
    assert torch.equal(batch, model.set_fast_path(False).generate(some_ids(3, 6), max_new_tokens=3))


def test_without_a_compiler_it_says_so_and_decodes_as_usual():
    model = randomised(tiny_lm("gpt2", num_hidden_layers=1))
    expected = decode(model, 8)
    missing = {"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}
    with torch._inductor.config.patch(missing), pytest.warns(UserWarning, match="no fast path"):
        assert torch.equal(decode(model.set_fast_path(), 8), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_it_gives_the_stock_tokens():
    model, ids = randomised(tiny_lm()).cuda(), some_ids(1, 9).cuda()
    expected = model.generate(ids, max_new_tokens=5)
    assert torch.equal(model.set_fast_path().generate(ids, max_new_tokens=5), expected)
