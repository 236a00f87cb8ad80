"""The three properties of the design, for every router, with every weight randomised."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROUTERS, assert_close, randomised, some_ids, tiny_lm

from prisme_hf import PrismeForCausalLM, Router, register_router
from prisme_hf.model.routers import ROUTERS as REGISTRY
from prisme_hf.model.versions import CACHE

every_router = pytest.mark.parametrize("router", ROUTERS)


@pytest.fixture(scope="module", params=["sparse", "dense", "recurrent"])
def model(request):
    return randomised(tiny_lm(), editor=request.param).requires_grad_(False)


@every_router
def test_budget_zero_is_the_backbone_and_more_is_not(model, router):
    ids = some_ids(3, 9)
    plain = model.backbone(ids).logits
    assert torch.equal(model(ids, budget=0, router=router).logits, plain)
    thought = model(ids, budget=8, router=router)
    acted = thought.actions_taken > 0
    assert torch.equal(thought.logits[~acted], plain[~acted])
    assert (thought.logits - plain)[acted].abs().amax(-1).min() > 0.01


@every_router
def test_cached_equals_uncached(model, router):
    ids, cache = some_ids(2, 10), None
    whole = model(ids, budget=8, router=router)
    for start_at, end in ((0, 4), (4, 5), (5, 9), (9, 10)):
        step = model(
            ids[:, start_at:end], **{CACHE: cache}, use_cache=True, budget=8, router=router
        )
        assert_close(step.logits, whole.logits[:, start_at:end])
        assert torch.equal(step.actions_taken, whole.actions_taken[:, start_at:end])
        cache = step[CACHE]
    assert len(cache.layers) == model.backbone.config.num_hidden_layers + 1


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 8), min_size=6, max_size=6), st.sampled_from(ROUTERS), st.integers(0, 4)
)
def test_the_cache_is_exact_whatever_each_token_spent(model, budgets, router, cropped):
    ids = some_ids(1, 14)
    cache = model(
        torch.cat([ids[:, :8], some_ids(1, cropped, seed=1)], 1), use_cache=True, budget=cropped % 2
    )[CACHE]
    cache.crop(-cropped)
    for column, budget in enumerate(budgets, 8):
        step = model(ids[:, column : column + 1], **{CACHE: cache}, budget=budget, router=router)
        whole = model(ids[:, : column + 1], logits_to_keep=1, budget=budget, router=router)
        assert_close(step.logits, whole.logits)
        assert torch.equal(step.actions_taken, whole.actions_taken)


@every_router
def test_a_left_padded_row_equals_the_row_alone(model, router):
    ids, mask = some_ids(2, 10), torch.ones(2, 10, dtype=torch.long)
    mask[0, :4] = 0
    padded = model(ids, attention_mask=mask, budget=8, router=router)
    assert_close(padded.logits[0, 4:], model(ids[:1, 4:], budget=8, router=router).logits[0])
    assert not padded.actions_taken[0, :4].any()


@every_router
def test_later_tokens_never_change_earlier_ones(model, router):
    ids = some_ids(2, 10)
    other = torch.cat([ids[:, :6], some_ids(2, 4, seed=1)], 1)
    assert_close(*(model(each, budget=8, router=router).logits[:, :6] for each in (ids, other)))


@every_router
def test_a_stopped_token_runs_no_editor_code(model, router):
    seen = []
    with model.editor.marks.key.register_forward_hook(
        lambda _, inputs, __: seen.append(len(inputs[0]))
    ):
        taken = model(some_ids(4, 12), budget=8, router=router).actions_taken
    assert seen == [int((taken > step).sum()) for step in range(int(taken.max()))]
    assert (len(taken.unique()) > 1) == (router in ("entropy", "norm", "value"))


@given(st.lists(st.booleans(), min_size=12, max_size=12).filter(any))
def test_padding_anywhere_is_as_if_it_were_not_there(model, real):
    ids, mask = some_ids(1, 12), torch.tensor([real])
    dial = {"budget": 3, "router": "random"}
    padded = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0), **dial)
    assert_close(padded.logits[mask], model(ids[mask][None], **dial).logits[0])


def test_chunked_attention_gives_the_same_logits_and_gradients(monkeypatch):
    model, ids, results = randomised(tiny_lm()), some_ids(3, 12), []
    for size in (100, 5):
        monkeypatch.setattr(model.editor, "tokens_at_once", lambda _, size=size: size)
        output = model(ids, labels=ids, budget=4, router="norm")
        results.append(
            (output.logits, *torch.autograd.grad(output.loss, model.editor.marks.key.weight))
        )
    assert_close(*results)


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_only_the_wanted_positions_are_edited(form):
    model = randomised(tiny_lm(), form)
    for keep in (1, 0):
        seen = []
        with model.prisme_parts().editor.marks.key.register_forward_hook(
            lambda _, i, __, seen=seen: seen.append(len(i[0]))
        ):
            model(input_ids=some_ids(1, 20), logits_to_keep=keep, budget=8)
        assert seen == [keep or 20] * 8


def test_a_registered_router_is_used(monkeypatch):
    class EvenPositions(Router):
        def acts(self, workspace):
            return workspace.position % 2 == 0

    monkeypatch.setattr("prisme_hf.model.routers.ROUTERS", dict(REGISTRY))
    register_router("even", EvenPositions)
    taken = randomised(tiny_lm())(some_ids(1, 4), budget=3, router="even").actions_taken
    assert taken.tolist() == [[3, 0, 3, 0]]
    with pytest.raises(ValueError, match="already named"):
        register_router("value", EvenPositions)


@pytest.mark.parametrize(
    ("dial", "message"),
    [({"budget": b}, "unknown budget.*0, 1, 2") for b in (9, -1, 1.5, True, "4")]
    + [({"router": r}, "unknown router.*uniform") for r in ("best", "oracle1")],
)
def test_a_wrong_dial_names_the_choices(dial, message):
    with pytest.raises(ValueError, match=message):
        PrismeForCausalLM.from_backbone(tiny_lm()).generate(
            some_ids(1, 3), max_new_tokens=1, **dial
        )


@pytest.mark.parametrize(
    "setting", [{"widht": 8}, {"editor": "wide"}, {"heads": 0}, {"width": 10**6}]
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PrismeForCausalLM.from_backbone(tiny_lm(), **setting)
