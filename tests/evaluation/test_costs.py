"""Counting and timing a token, and the command that measures the manual's figures."""

import pytest
import torch
from support import EDITOR, ROUTERS, randomised, some_ids, tiny_lm
from torch.utils.flop_counter import FlopCounterMode

from prisme_hf import PrismeForCausalLM
from prisme_hf.evaluation import latency
from prisme_hf.evaluation.operations import Operations
from prisme_hf.inference.system import NO_DIAL, Dial
from prisme_hf.model.versions import CACHE


@pytest.fixture(scope="module", params=["sparse", "dense", "recurrent"])
def model(request):
    lm = tiny_lm()
    lm.set_attn_implementation("eager")  # the counter cannot see into the fused kernel
    return randomised(lm, editor=request.param).requires_grad_(False)


@pytest.mark.parametrize("router", ROUTERS)
def test_analytic_operations_are_within_two_percent_of_counted_ones(model, router):
    lm, ids = model.backbone, some_ids(1, 30)
    operations = Operations.of(model, 30)

    def counted(network, **dial):
        cache = network(ids[:, :-1], use_cache=True)[CACHE]
        with FlopCounterMode(display=False) as counter:
            output = network(ids[:, -1:], **{CACHE: cache}, **dial)
        return counter.get_total_flops(), output

    bare, _ = counted(lm)
    assert operations.backbone == pytest.approx(bare, rel=0.02)
    for budget in (0, 1, 8):
        total, output = counted(model, budget=budget, router=router)
        assert operations.extra(router, budget, int(output.actions_taken)) == pytest.approx(
            total - bare, rel=0.02
        )


def test_latency_is_per_token_and_relative_to_the_same_path(monkeypatch):
    """On a clock that only a forward pass and its actions advance."""
    now, model = [0.0], PrismeForCausalLM.from_backbone(tiny_lm(), **EDITOR)

    def spend(_module, _inputs, output):
        now[0] += 0.010 + 0.001 * int(output.get("actions_taken", 0))

    monkeypatch.setattr(latency, "synchronised_time", lambda: now[0])
    contenders = [
        latency.Contender("frozen", NO_DIAL, "stock", model.backbone),
        latency.Contender("prisme", Dial("uniform", 4), "stock", model),
        latency.Contender("prisme", Dial("uniform", 2), "fast", model),
    ]
    with model.register_forward_hook(spend), model.backbone.register_forward_hook(spend):
        rows = latency.time_decoding(contenders, some_ids(2, 9).tolist(), tokens=3)
    assert [row["ms_per_token"] for row in rows] == pytest.approx([10, 14, 12])
    assert [row["ratio"] for row in rows] == pytest.approx([1, 1.4, 1])
    assert [row["mean_actions"] for row in rows] == [0, 4, 2]


@pytest.mark.parametrize("editor", ["sparse", "dense", "recurrent"])
@torch.no_grad()
def test_a_scripted_controller_stops_by_itself_after_two_actions(editor):
    model = PrismeForCausalLM.from_backbone(tiny_lm(), **EDITOR, editor=editor)
    latency.script_controller(model.editor.controller)
    ids, dial = some_ids(1, 60), {"router": "value", "budget": 8}
    prompt = model(ids[:, :-1], use_cache=True, **dial)
    step = model(ids[:, -1:], **{CACHE: prompt[CACHE]}, **dial)
    assert torch.cat([prompt.actions_taken, step.actions_taken], 1).unique().tolist() == [2]
