import json
import re

import pytest
from support import randomised, small_tokenizer, tiny_lm

import prisme_hf

HOSTILE = "</script><img src=x onerror=alert(1)> [red]x[/red] \x1b[2J {{ 7 * 7 }}"


@pytest.mark.parametrize("form", ["model", "adapter"])
def test_a_trace_repeats_what_generate_did(form):
    tokenizer = small_tokenizer()
    model, prompt = (
        randomised(tiny_lm(vocab_size=len(tokenizer)), form, ["norm"]),
        "Code: x = 1; print x.",
    )
    trace = prisme_hf.trace(model, prompt, tokenizer, router="norm", budget=5, max_new_tokens=3)
    ids = model.generate(
        **tokenizer(prompt, return_tensors="pt"), router="norm", budget=5, max_new_tokens=3
    )
    taken = model(input_ids=ids[:, :-1], router="norm", budget=5).actions_taken[0, -3:]
    assert [token.text for token in trace.tokens] == [
        tokenizer.decode([token]) for token in ids[0, -3:]
    ]
    assert [len(token.actions) for token in trace.tokens] == taken.tolist()
    for number, token in enumerate(trace.tokens):
        last = token.actions[-1]
        assert last.top[0][0] == token.text
        assert len(last.look) == len(trace.prompt) + number and sum(last.look) == pytest.approx(
            1, abs=0.02
        )
    assert not any(token.actions for token in trace.by_budget[0])
    assert trace._repr_html_().startswith("<iframe sandbox")


def test_a_prompt_stays_text_in_the_terminal_and_on_the_page(prisme, study, tmp_path):
    printed = prisme(
        "trace",
        study / "seed-1/prisme",
        HOSTILE,
        "--router",
        "uniform",
        "--html",
        tmp_path / "t.html",
    ).out
    assert "\x1b" not in printed and "marked most" in printed
    page = (tmp_path / "t.html").read_text()
    assert page.count("</script>") == 2 and "<img" not in page and "innerHTML" not in page
    assert (
        "".join(json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["prompt"])
        == HOSTILE
    )
    prisme("trace", study / "backbone", "x", refused="no PRISME editor")
