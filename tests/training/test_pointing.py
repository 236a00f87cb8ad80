"""The pointer: that it learns to answer from a text, and that the editor spells what it chose."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EDITOR, randomised, some_ids, tiny_lm

import prisme_hf
from prisme_hf import PrismeForCausalLM
from prisme_hf.data.prompting import Prompting
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.model.pointer import EXCLUDED, OTHER_ANSWERS, SPAN_TOKENS
from prisme_hf.storage import read_json
from prisme_hf.tasks.answers import AnswerSpace
from prisme_hf.tasks.sources import read_examples
from prisme_hf.training.span_tables import fill_tables

TEXT = 'Guest: Walter Khouri left "Runaways" at 7:30 pm on 12 May 1926, in Łódź.\nThe answer:'
CHAT = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>{% endfor %}"
CHAT += "{% if add_generation_prompt %}assistant:\n{% endif %}"


@pytest.fixture(scope="module", params=["plain", "chat"])
def speller(request):
    """An editor that trusts its probe alone. In a chat, answers start with no space."""
    words = TEXT.replace("Łódź", "").replace('"', "").split()
    tokenizer = train_tokenizer([" ".join(words), "\n".join(words), "yes yes"] * 3, 400)
    tokenizer.chat_template = CHAT if request.param == "chat" else None
    prompting = replace(Prompting.for_tokenizer(tokenizer), other_answers=(" yes",))
    lm = tiny_lm(vocab_size=len(tokenizer), hidden_size=256)
    model = PrismeForCausalLM.from_backbone(lm, tokenizer=tokenizer, **EDITOR | {"code_size": 256})
    editor = model.editor.requires_grad_(False)
    editor.trust.copy_(torch.tensor([0, 0, 0, 1]))
    examples = read_examples([{"prompt": p, "answer": " May"} for p in (TEXT, "The date:")])
    rows = prompting.encode(tokenizer, examples)
    probe = editor.expect_spans(len(tokenizer))
    task = AnswerSpace(tokenizer, prompting)
    fill_tables(probe, task, rows, editor.reader, lm.get_output_embeddings().weight)
    return model, tokenizer, rows.prompts()[0]


def answer_when_pointing_at(speller, choice):
    """`choice` is a start and a length in tokens, or else the number of another answer."""
    model, tokenizer, prompt = speller

    def logits(prompts, *_):
        spans = torch.full((*prompts.mask.shape, SPAN_TOKENS), EXCLUDED)
        spans[:, :10, :2] = -3  # rivals, which together have about half of the probability
        others = torch.full((len(spans), OTHER_ANSWERS), EXCLUDED)
        if isinstance(choice, tuple):
            spans[:, choice[0], choice[1] - 1] = 0
        else:
            others[:, choice] = 0
        return spans, others

    with mock.patch.object(model.editor.probe.pointer, "forward", logits):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=30, budget=1, eos_token_id=0)
    return tokenizer.decode(ids[0, len(prompt) :])


@pytest.mark.parametrize(
    "answer", ["Walter Khouri", "Runaways", "7:30 pm", "12 May 1926", "1926", "Łódź"]
)
def test_the_chosen_span_is_spelled_and_then_ended(speller, answer):
    _, tokenizer, prompt = speller
    (span,) = [
        (start, length)
        for start in range(len(prompt))
        for length in range(1, 20)
        if tokenizer.decode(prompt[start : start + length]).removeprefix(" ") == answer
        and tokenizer.decode(prompt[start]) != " "
    ]
    space = "" if tokenizer.chat_template else " "
    assert answer_when_pointing_at(speller, span) == f"{space}{answer}<|endoftext|>"


def test_another_answer_is_begun(speller):
    assert answer_when_pointing_at(speller, 0).lstrip().startswith("yes")


@given(st.lists(st.sampled_from(["Walter", " left", " 12", " May", "\n", "."]), min_size=1))
def test_a_text_that_follows_no_cue_gets_no_vote(speller, words):
    model, tokenizer, _ = speller
    logits = model(torch.tensor([tokenizer.encode("".join(words))]), budget=1).logits
    assert logits.abs().max() < 1e-4


def test_it_trains_under_autocast():
    model = randomised(tiny_lm(), tuned=[], points=True).train()
    ids = some_ids(2, 30)
    with torch.autocast("cpu", torch.bfloat16):
        model(ids, labels=ids).loss.backward()
    gradients = [weight.grad for weight in model.editor.probe.parameters()]
    assert all(each.isfinite().all() and each.any() for each in gradients)


def lookups(count, seed, question_first=False):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        keys = rng.sample("bcdfghjkmnpqrstvwz", 4)
        values = [str(rng.randrange(1000)) for _ in keys]
        text = " ".join(f"{key} = {value}." for key, value in zip(keys, values, strict=True))
        asked = rng.randrange(4)
        parts = [text, f"print {keys[asked]}?"][:: -1 if question_first else 1]
        rows.append({"prompt": "\n".join(parts) + "\nAnswer:", "answer": values[asked]})
    return rows


@pytest.mark.parametrize("question_first", [False, True])
def test_a_fit_learns_to_look_up_from_few_rows(base, tmp_path, question_first):
    """A guess among the four values would score 25 %, and the marks need far more steps."""
    rows = lookups(150, 0, question_first)
    options = EDITOR | {"steps": 50, "batch_size": 8, "code_size": 32}
    fitted = prisme_hf.fit(base, rows, tmp_path, **options)
    record = read_json(tmp_path / "training.json")
    assert record["stages"]["pointer"]["best"]["exact_match"] > 0.8
    unseen = lookups(40, 1, question_first)
    if not question_first:  # every training prompt had one, but it is no part of the cue
        unseen = [row | {"prompt": row["prompt"].replace("?", "")} for row in unseen]
    answered = prisme_hf.predict(fitted.adapter, unseen)
    assert sum(row["prediction"] == row["answer"] for row in answered) > 30
