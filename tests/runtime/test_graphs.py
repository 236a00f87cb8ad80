"""ONNX Runtime gives what the plain equations give. Tests share their shapes, and so graphs."""

import copy
import json
import os
import pickle
from unittest import mock

import pytest
import torch
from architectures import ARCHITECTURES, build
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support import (
    ROOT,
    assert_close,
    copy_task,
    randomised,
    read_jsonl,
    run_program,
    small_tokenizer,
    some_ids,
    tiny_lm,
    write_jsonl,
)

import prisme_hf
from prisme_hf.data.prompting import Prompting
from prisme_hf.inference.decoding import Generation
from prisme_hf.inference.engine import Batch
from prisme_hf.inference.loading import load_system, read_lm
from prisme_hf.inference.texts import Thinking
from prisme_hf.model.routers import router_class
from prisme_hf.model.versions import CACHE
from prisme_hf.runtime import backbone, editor, store
from prisme_hf.serving.models import load_models, warm_up

ROUTERS = ("uniform", "value", "random")
PROMPT = "The Marie MARIE marie, Walterhugo x = 4; print x of Walterhugo."


@pytest.fixture(autouse=True, scope="module")
def even_for_tiny_models():
    with mock.patch.object(editor, "LEAST_WIDTH", 0), torch.no_grad():
        yield


def plainly():
    return mock.patch.dict(os.environ, PRISME_NO_GRAPHS="1")


def with_editor(lm):
    """Its gate and its salience go both ways, and its probe has more edges than a short text."""
    with plainly():
        model = randomised(lm, tuned=["value"], tokenizer=small_tokenizer())
    model.editor.relevance.weight.mul_(10)
    model.editor.marks.salience.vote.bias.sub_(1)
    model.editor.expect_labels(4, edges=30, head=True)
    probe = model.editor.probe
    for tensor in (probe.weight, probe.directions, model.editor.marks.classify.weight):
        tensor.normal_(std=0.1)
    probe.multipliers.random_(2**40)
    probe.depths[2:] = 1  # two edges leave the root, and one each of the tokens 2 to 29
    probe.keys[2:] = (torch.arange(2, 30) + 1) * probe.multipliers[0]
    probe.ranges[:, 0] = torch.arange(30) % 2
    probe.ranges[:, 1] = 2 + torch.arange(30) % 3
    return model


@pytest.fixture
def model(base):
    return with_editor(read_lm(base))


def decode(model, ids, tokens=5, **options):
    """Each step's logits, and the cache."""
    options |= {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    mask = (ids > 0).long()
    output = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=tokens, **options)
    return torch.stack(output.logits), output.get(CACHE)


def assert_steps_match(model, ids, start, **dial):
    with plainly():
        expected = model(ids, attention_mask=ids > 0, use_cache=True, **dial)
    cache = model(ids[:, :start], attention_mask=ids[:, :start] > 0, use_cache=True, **dial)[CACHE]
    for at in range(start, ids.shape[1]):
        step = model(
            ids[:, at, None], attention_mask=ids[:, : at + 1] > 0, **{CACHE: cache}, **dial
        )
        assert torch.equal(step.actions_taken[:, 0], expected.actions_taken[:, at])
        assert_close(step.logits[:, 0], expected.logits[:, at])
    ours = cache.layers[-1]
    assert {None, router_class(dial["router"])} <= ours._in_graph.graphs._runners.keys()
    assert torch.equal(ours.memory.words[ids > 0], expected[CACHE].layers[-1].memory.words[ids > 0])
    return expected.actions_taken


@pytest.mark.parametrize("router", ROUTERS)
def test_the_editors_graphs_think_as_the_equations_do(base, router):
    model = with_editor(read_lm(base))
    words = torch.tensor(small_tokenizer().encode(PROMPT))
    counts = set()

    @settings(max_examples=5)
    @given(st.integers(1, 90), st.integers(1, 8))
    def check(length, budget):
        ids = torch.cat([some_ids(2, length), words.expand(2, -1)], 1)
        ids[1, : length // 2] = 0
        with mock.patch.object(editor, "_SPARE_POSITIONS", 3), torch.inference_mode():
            taken = assert_steps_match(model, ids, length, router=router, budget=budget)
        counts.update(taken[:, length:].flatten().tolist())

    check()
    assert 0 in counts and len(counts) > 1


def test_a_pointer_thinks_in_a_graph_as_in_the_equations(base):
    with plainly():
        model = randomised(read_lm(base), tuned=[], points=True)
    for length in (3, 70):
        ids = some_ids(2, length + 20)
        ids[1, : length // 2] = 0
        assert assert_steps_match(model, ids, length, router="uniform", budget=1).any()


def test_asides_are_kept_in_a_graph_as_in_the_equations_while_the_prose_mounts_up(model):
    ids = some_ids(2, 100)
    ids[1, :30] = 0
    dial = {"router": "uniform", "budget": 2}
    before = model(ids, attention_mask=ids > 0, **dial).logits
    model.editor.keep_asides()
    assert_steps_match(model, ids, 20, **dial)
    assert not torch.allclose(model(ids, attention_mask=ids > 0, **dial).logits, before, atol=1e-3)


def test_an_adapter_of_format_3_thinks_as_it_did():
    model = load_system(ROOT / "tests/fixtures/format-3/fit").model
    model.editor.relevance.bias.fill_(50)
    assert assert_steps_match(model, some_ids(1, 24), 18, router="uniform", budget=3).all()


def test_a_cache_in_a_graph_can_be_copied_cropped_and_paused(model):
    ids = some_ids(1, 16)
    expected = model(ids).logits
    cache = model.set_fast_path()(ids[:, :10], use_cache=True)[CACHE]
    model(ids[:, 10:11], **{CACHE: cache})
    others = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), copy.copy(cache)]
    others[-1].layers = list(map(copy.copy, cache.layers))
    model(ids[:, :1], **{CACHE: cache})
    cache.crop(-1)
    for each in (cache, *others):
        assert_close(model(ids[:, 11:12], **{CACHE: each}).logits, expected[:, 11:12])
        model(ids[:, 12:13], **{CACHE: each}, budget=0)
        for at in (13, 14):
            assert_close(model(ids[:, at, None], **{CACHE: each}).logits[:, 0], expected[:, at])


def merge_a_lora(model):
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(model.backbone, config).merge_and_unload()


CHANGES = {
    "the editor, in place": lambda model: model.editor.marks.write.weight.data.mul_(-3),
    "a hook": lambda model: model.editor.marks.write.register_forward_hook(lambda *io: -3 * io[2]),
    "a merged LoRA": merge_a_lora,
    "one row of the head": lambda model: model.backbone.lm_head.weight[5].mul_(-3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_graph_never_outlives_a_change(model, change):
    model.editor.relevance.bias.fill_(50)
    before, _ = decode(model.set_fast_path(), some_ids(1, 9))
    CHANGES[change](model)
    after, _ = decode(model, some_ids(1, 9))
    with plainly():
        assert_close(after, decode(model.set_fast_path(False), some_ids(1, 9))[0])
    assert not torch.allclose(after[1:], before[1:], atol=0.01)


def test_a_patched_equation_runs_in_pytorch(model, monkeypatch):
    assert decode(model, some_ids(1, 9))[1].layers[-1]._in_graph
    monkeypatch.setattr(type(model.editor), "shift", lambda _, workspace, __: 0 * workspace.hidden)
    assert_close(decode(model, some_ids(1, 9))[0], decode(model, some_ids(1, 9), budget=0)[0])


def test_the_fast_path_follows_a_resized_vocabulary(model):
    model.set_fast_path().resize_token_embeddings(600, mean_resizing=False)
    with mock.patch.object(backbone, "stored_decoder_graph", side_effect=ValueError("to be quick")):
        assert model(some_ids(1, 5)).logits.shape[-1] == 600


def test_stored_graphs_follow_the_code_and_survive_damage_and_a_read_only_disk(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(store.constants, "HF_ASSETS_CACHE", tmp_path)
    make = mock.Mock(return_value=b"graph")

    def tracings():
        assert store.load_or_make(store.path_of("shape"), make) == b"graph"
        return make.call_count

    assert [tracings(), tracings()] == [1, 1]
    for damage in (lambda content: content[:-1], lambda content: b""):
        store.path_of("shape").write_bytes(damage(store.path_of("shape").read_bytes()))
        tracings()
    with mock.patch("pathlib.Path.mkdir", side_effect=OSError(30, "Read-only file system")):
        assert tracings() == 3
        monkeypatch.setattr(store, "_CODE", "of the next release")
        assert [tracings(), tracings()] == [4, 5]
    assert "could not be kept" in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_the_fast_path_gives_the_stock_logits_in_any_batch(architecture, base, monkeypatch):
    monkeypatch.setattr(backbone, "_SPARE_POSITIONS", 2)
    layers = 1 if architecture == "gpt2" else 2
    is_shared = architecture == "llama"
    lm = read_lm(base) if is_shared else tiny_lm(architecture, num_hidden_layers=layers)
    fast = backbone.fast_backbone(lm)
    ids = some_ids(3, 9)
    ids[0, :6] = 0
    for own, options in ((ids, {}), (ids[1:2], {}), (ids[1:], {"num_beams": 2})):
        logits, cache = decode(fast, own, **options)
        assert_close(logits, decode(lm, own, **options)[0])
        assert cache.prisme_buffer
    rounded, _ = decode(backbone.fast_backbone(lm, int8=True), ids[1:], 1)
    exact, _ = decode(lm, ids[1:], 1)
    assert 0 < (rounded - exact).norm() < 0.03 * exact.norm()

    answers = []
    for each in (lm, fast):
        asked = [Generation(some_ids(n, seed=n).tolist(), Thinking(), n, ()) for n in (7, 3, 5)]
        batch = Batch(each, asked[:2])
        batch.advance()
        batch.join(Batch(each, asked[2:]))
        batch.finish()
        answers.append([generation.ids for generation in asked])
    assert answers[0] == answers[1]


def test_int8_steps_are_close_and_are_the_same_in_any_batch(base):
    lm = read_lm(base)
    fast = backbone.fast_backbone(lm, int8=True)
    ids = some_ids(3, 9)

    def step(model, rows):
        cache = model(ids[rows, :8], use_cache=True)[CACHE]
        return model.model(input_ids=ids[rows, 8:], **{CACHE: cache}).last_hidden_state

    rounded, exact = step(fast, slice(3)), step(lm, slice(3))
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.06
    assert_close(step(fast, slice(1)), rounded[:1])
    with pytest.raises(ValueError, match="on a CPU"):
        backbone.fast_backbone(lm.to("meta"), int8=True)


@pytest.mark.parametrize(
    ("architecture", "reason"), [("mpt", "its attention does not"), ("lfm2", "it has recurrent")]
)
def test_a_backbone_that_cannot_be_traced_says_so_and_runs_as_usual(architecture, reason, caplog):
    lm = build(architecture, **ARCHITECTURES[architecture])
    fast = backbone.fast_backbone(lm)
    assert torch.equal(decode(fast, some_ids(1, 9))[0], decode(lm, some_ids(1, 9))[0])
    assert caplog.text.count(f"has no fast path, and runs as usual: {reason}") == 1


@pytest.fixture
def adapter(model, tmp_path):
    model.config.update({"router": "value", "budget": 8})
    prisme_hf.to_adapter(model).save_pretrained(folder := tmp_path / "adapter")
    Prompting(stop_token_ids=(0,), max_new_tokens=5, separator="\nAnswer:").save(folder)
    return folder


def test_every_command_that_answers_takes_the_fast_path(adapter, prisme, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", copy_task(3))

    def outputs(*flag):
        out = tmp_path / f"{len(flag)}.jsonl"
        commands = [("generate", PROMPT), ("predict", "--data", data, "--out", out)]
        commands += [("eval", "--eval-data", data, "--budget", 2, "--router", "uniform")]
        shown = []
        for name, *arguments in commands:
            with mock.patch.object(backbone, "_Buffer", wraps=backbone._Buffer) as buffers:
                shown.append(prisme(name, adapter, *arguments, *flag).out)
            assert buffers.called == bool(flag)
        return shown[0], read_jsonl(out), shown[2]

    assert outputs("--fast") == outputs()
    served = load_models([str(adapter)], None, None, None, fast="int8")
    warm_up(served)
    assert served[str(adapter)].system.backbone.model.sessions.int8


@pytest.mark.parametrize("labels", [(), (" red", " red fox", " blue")], ids=["text", "labels"])
def test_the_example_answers_from_an_export_with_no_pytorch(adapter, prisme, tmp_path, labels):
    Prompting(False, (0,), 5, separator="\nAnswer:", labels=labels).save(adapter)
    prisme("export", adapter, "--out", out := tmp_path / "onnx")
    prisme("export", adapter, "--out", out, refused="already exists")
    example = ROOT / "examples/answer_from_onnx.py"
    assert len(example.read_text().splitlines()) < 60
    printed = run_program(f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "prisme_hf"]))  # imports fail
for budget in ([], ["1"], ["0"]):
    sys.argv = ["", {str(out)!r}, {PROMPT!r}, *budget]
    runpy.run_path({str(example)!r})
""")
    ask = prisme_hf.pipeline(adapter)
    for line, budget in zip(printed.splitlines(), (None, 1, 0), strict=True):
        found = json.loads(line)
        with plainly():
            (expected,) = ask(PROMPT, budget=budget)
        assert found["answer"] == expected["generated_text"]
        assert sum(found["actions"]) == expected["actions"]
