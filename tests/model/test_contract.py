"""One contract, over both forms and six architectures."""

import copy

import pytest
import torch
from support import ARCHITECTURES, assert_close, randomised, small_tokenizer, some_ids, tiny_lm
from transformers import pipeline

from prisme_hf.model.versions import CACHE

DIAL = {"budget": 4, "router": "norm"}
NEW = 5


@pytest.fixture(
    scope="module",
    params=[
        *((name, form) for name in ARCHITECTURES for form in ("model", "adapter")),
        ("llama", "adapter", "pointer"),
    ],
    ids="-".join,
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def model(case):
    model = randomised(tiny_lm(case[0]), case[1], [DIAL["router"]], points="pointer" in case)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def prompt():
    return some_ids(1, 4).repeat(1, 2)  # the repeat gives prompt lookup something to find


@pytest.fixture(scope="module")
def expected(model, prompt):
    """Greedy decoding by hand, with no cache."""
    ids = prompt
    for _ in range(NEW):
        ids = torch.cat([ids, model(input_ids=ids, **DIAL).logits[:, -1:].argmax(-1)], 1)
    assert not torch.equal(ids, generate(model, prompt, budget=0))
    return ids


def generate(model, ids, **options):
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.generate(input_ids=ids, **{"max_new_tokens": NEW} | DIAL | options)


def test_budget_zero_is_the_bare_model(model, case, prompt):
    assert torch.equal(model(input_ids=prompt, budget=0).logits, tiny_lm(case[0])(prompt).logits)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 3},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=["greedy", "static", "chunked", "lookup"],
)
def test_ways_of_decoding(model, prompt, expected, options):
    assert torch.equal(generate(model, prompt, **options), expected)


def test_assisted_decoding(model, case, prompt, expected):
    assert torch.equal(generate(model, prompt, assistant_model=tiny_lm(case[0])), expected)


@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 3}], ids=["sampling", "beams"]
)
def test_cached_search_equals_uncached(model, prompt, options):
    results = []
    for use_cache in (True, False):
        torch.manual_seed(1)
        results.append(generate(model, prompt, use_cache=use_cache, **options))
    assert torch.equal(*results)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"]
)
def test_left_padding(model, prompt, expected, options):
    ids = torch.cat([torch.cat([torch.zeros(1, 3).long(), prompt], 1), some_ids(1, 11)])
    padded = generate(model, ids, attention_mask=(ids != 0).long(), **options)
    assert torch.equal(padded[0, 3:], expected[0])


def test_right_padding(model, prompt):
    ids = torch.cat([prompt, torch.zeros(1, 3).long()], 1)
    padded = model(input_ids=ids, attention_mask=(ids != 0).long(), **DIAL)
    assert_close(padded.logits[:, :8], model(input_ids=prompt, **DIAL).logits)


def test_packed_sequences(model):
    first, second = some_ids(1, 5), some_ids(1, 6, seed=1)
    positions = torch.cat([torch.arange(5), torch.arange(6)])[None]
    packed = model(
        input_ids=torch.cat([first, second], 1), position_ids=positions, use_cache=False, **DIAL
    )
    assert_close(packed.logits[:, 5:], model(input_ids=second, **DIAL).logits)


def test_a_passed_cache_filled_at_another_budget(model, prompt, expected):
    cache = model(input_ids=prompt[:, :5], use_cache=True, budget=0)[CACHE]
    assert torch.equal(generate(model, prompt, **{CACHE: copy.deepcopy(cache)}), expected)
    rest = model(input_ids=prompt[:, 5:], past_key_values=cache, **DIAL)
    assert_close(rest.logits, model(input_ids=prompt, **DIAL).logits[:, 5:])


def test_a_cache_of_the_bare_model_is_refused(model, case, prompt):
    cache = tiny_lm(case[0])(prompt[:, :5], use_cache=True)[CACHE]
    with pytest.raises(ValueError, match="fill it with the PRISME model"):
        model(input_ids=prompt[:, 5:], **{CACHE: cache})


def test_inputs_embeds(model, prompt, expected):
    embeds = model.get_input_embeddings()(prompt)
    assert torch.equal(
        model.generate(inputs_embeds=embeds, max_new_tokens=NEW, **DIAL), expected[:, 8:]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_bases(case, prompt, dtype):
    lm = tiny_lm(case[0]).to(dtype)
    plain = lm(prompt).logits
    model = randomised(lm, case[1], tuned=())
    assert torch.equal(model(input_ids=prompt, budget=0).logits, plain)
    output = model(input_ids=prompt, labels=prompt, budget=4)
    output.loss.backward()
    gradient = model.prisme_parts().editor.marks.key.weight.grad
    assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any()
    assert generate(model, prompt).shape == (1, 8 + NEW)


def test_pipeline(case):
    tokenizer = small_tokenizer()
    model = randomised(tiny_lm(case[0], vocab_size=len(tokenizer)), case[1], tuned=())
    complete, text = pipeline("text-generation", model=model, tokenizer=tokenizer), "Code: x = 1;"
    outputs = [
        complete(text, budget=budget, max_new_tokens=NEW, do_sample=False, return_tensors=True)[0]
        for budget in (0, 4)
    ]
    direct = generate(model, tokenizer(text, return_tensors="pt").input_ids, router="uniform")
    assert outputs[0] != outputs[1] == {"generated_token_ids": direct[0].tolist()}
