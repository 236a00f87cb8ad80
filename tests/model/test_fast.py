import copy
import shutil

import pytest
import torch
from support import ARCHITECTURES, assert_close, randomised, some_ids, tiny_lm
from torch._dynamo.utils import counters
from transformers.models.llama import modeling_llama

from prisme_hf import PrismeForCausalLM
from prisme_hf.model import compiling, fast, graphs, int8, static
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
def test_it_gives_the_stock_logits_and_compiles_once_for_all_models_of_a_shape(monkeypatch):
    monkeypatch.setattr(static, "_SPARE_COLUMNS", 3)  # so that the cache outgrows its buffer
    monkeypatch.setattr(compiling, "_LARGE", 2048)  # so that the head's product is split
    model = randomised(tiny_lm(num_hidden_layers=1))
    cases = [
        (9, 8, "value"),
        (9, 2, "uniform"),
        (5, 1, "random"),
        (300, 8, "uniform"),
        (4, 3, "value"),
        (16, 0, "uniform"),
        (1, 3, "entropy"),
    ]
    stock = [
        decode(model, length, budget=budget, router=router) for length, budget, router in cases
    ]
    model.set_fast_path()
    counts = [counters["stats"]["unique_graphs"]]
    for (length, budget, router), expected in zip(cases, stock, strict=True):
        assert_close(decode(model, length, budget=budget, router=router), expected)
        counts.append(counters["stats"]["unique_graphs"])
    # Nothing of the first model's graphs is in memory for this one, so it reads them from disk.
    other = PrismeForCausalLM.from_editor(tiny_lm(num_hidden_layers=1, seed=1), model.editor)
    expected = decode(other, 20)
    assert_close(decode(other.set_fast_path(), 20), expected)
    counts.append(counters["stats"]["unique_graphs"])
    assert Compiled.failure is None
    assert counts[0] < counts[1] == counts[-1]
    batch = model.generate(some_ids(3, 6), max_new_tokens=3)
    assert torch.equal(batch, model.set_fast_path(False).generate(some_ids(3, 6), max_new_tokens=3))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_int8_steps_give_the_logits_of_rounded_weights_and_prompts_are_read_exactly(monkeypatch):
    monkeypatch.setattr(int8, "_WORTH_ROUNDING", 0)
    model = PrismeForCausalLM.from_backbone(tiny_lm(num_hidden_layers=1))
    weights = copy.deepcopy(model.state_dict())
    ids = some_ids(1, 10)

    @torch.no_grad()
    def prompt_then_step(between=lambda: None):
        read = model(ids[:, :9], use_cache=True, budget=0)
        between()
        return read.logits, model(ids[:, 9:], budget=0, **{CACHE: read[CACHE]}).logits

    def round_in_place():
        for layer in model.backbone.modules():
            if isinstance(layer, torch.nn.Linear):
                step = layer.weight.abs().amax(1, keepdim=True) / 127
                layer.weight.copy_((layer.weight / step).round() * step)

    model.set_fast_path(int8=True)
    prompt, step = prompt_then_step()
    assert Compiled.failure is None
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    model.set_fast_path(False)
    assert torch.equal(prompt, prompt_then_step()[0])
    assert not torch.allclose(step, prompt_then_step()[1], atol=1e-3)
    assert_close(step, prompt_then_step(round_in_place)[1])


@torch.no_grad()
def test_a_graphs_name_follows_what_it_computes_and_not_the_weights(monkeypatch):
    def name_of(lm):
        return graphs.fingerprint(lambda model, ids: model(ids), lm, some_ids(1, 1))

    usual = name_of(tiny_lm())
    assert name_of(tiny_lm(seed=1)) == usual
    hooked = tiny_lm()
    hooked.model.norm.register_forward_hook(lambda _, __, output: 2 * output)
    others = [tiny_lm(rms_norm_eps=0.1), tiny_lm(hidden_act="gelu"), tiny_lm().bfloat16(), hooked]
    names = [usual, *map(name_of, others)]
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: states)
    names.append(name_of(tiny_lm()))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    names.append(name_of(tiny_lm()))
    assert len(set(names)) == len(names)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@torch.no_grad()
def test_a_damaged_graph_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setattr(graphs, "cached_assets_path", lambda *_: tmp_path)
    layer, vector = torch.nn.Linear(8, 4), torch.randn(1, 8)
    name = graphs.fingerprint(compiling.fused, layer, vector)
    (tmp_path / name).write_bytes(b"cut short")
    step = fast._head_step.function
    assert_close(Compiled(step)(layer, vector), layer(vector))
    assert_close(graphs.loaded(step, name, layer, vector)(layer, vector), layer(vector))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_int8_copy_is_close_to_its_model(monkeypatch, architecture, dtype):
    monkeypatch.setattr(int8, "_WORTH_ROUNDING", 0)
    lm = tiny_lm(architecture).to(dtype)
    for name, weight in lm.named_parameters():
        if name.endswith("bias"):
            weight.normal_()
    lm.get_output_embeddings().weight[0] = 0  # a row with no scale
    rounded = int8.in_int8(lm)
    exact, near = (model(some_ids(1, 1)).logits for model in (lm, rounded))
    assert 0 < (exact - near).norm() < 0.05 * exact.norm()
    assert torch.equal(lm(some_ids(2, 3)).logits, rounded(some_ids(2, 3)).logits)


@pytest.mark.parametrize(
    ("key_heads", "queries", "options"),
    [
        (4, 1, {}),
        (2, 1, {"enable_gqa": True, "scale": 0.7}),
        (1, 1, {}),
        (4, 1, {"attn_mask": torch.arange(5)[None] > 1}),
        (4, 1, {"is_causal": True}),
        (4, 3, {}),
    ],
)
def test_rewritten_attention_is_pytorchs(key_heads, queries, options):
    torch.manual_seed(0)
    shapes = [(4, queries, 8), (key_heads, 5, 8), (key_heads, 5, 6)]
    inputs = [torch.randn(1, *shape) for shape in shapes]
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    assert_close(compiling._attention(*inputs, **options), expected)


def test_int8_steps_are_refused_off_a_cpu():
    with pytest.raises(ValueError, match="on a CPU"):
        PrismeForCausalLM.from_backbone(tiny_lm()).to("meta").set_fast_path(int8=True)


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
