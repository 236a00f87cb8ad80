import pytest
import transformers
from support import copy_task, randomised, small_tokenizer

import prisme_hf
from prisme_hf.data.prompting import Prompting
from prisme_hf.inference.loading import read_lm

ROWS = [{"text": row["prompt"][: 6 + 2 * n]} for n, row in enumerate(copy_task(5))]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(scope="module", params=[(" red", " red fox", " blue"), ()], ids=["labels", "text"])
def adapter(request, base, tmp_path_factory):
    """Its gate is shut on everything, and its prompts need a separator."""
    folder = tmp_path_factory.mktemp("piped")
    model = randomised(read_lm(base), "adapter", tuned=())
    model.prisme_parts().editor.relevance.bias.data.fill_(-50)
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    known = {"separator": "\nAnswer:", "labels": request.param, "prompt_column": "text"}
    Prompting(stop_token_ids=(0,), max_new_tokens=8, **known).save(folder)
    return folder


def test_it_answers_as_predict_does(adapter):
    rows = prisme_hf.predict(adapter, ROWS, budget=2)
    expected = [(row["prediction"], row["prediction_actions"]) for row in rows]
    assert all(actions for _, actions in expected)
    ask = prisme_hf.pipeline(adapter, budget=2)
    assert isinstance(ask, transformers.Pipeline) and ask.task == "text-generation"
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    ways = [map(ask, TEXTS), ask(TEXTS, batch_size=3), ask(ROWS), ask(chats), ask(t for t in TEXTS)]
    for answers in ways:
        assert [(each["generated_text"], each["actions"]) for (each,) in answers] == expected
    assert ask(TEXTS[0], budget=0)[0]["actions"] == 0
    whole = ask(chats[0], return_full_text=True)[0]["generated_text"]
    assert whole == [*chats[0], {"role": "assistant", "content": expected[0][0]}]


def test_samples_follow_the_seed_and_mistakes_are_named(adapter):
    ask = prisme_hf.pipeline(adapter)
    draws = []
    for _ in range(2):
        transformers.set_seed(0)
        answers = ask(TEXTS[:1] * 8, do_sample=True, temperature=50, batch_size=8)
        draws.append([each["generated_text"] for (each,) in answers])
    assert draws[0] == draws[1] and len(set(draws[0])) > 1
    with pytest.raises(prisme_hf.PrismeError, match="unknown option 'num_beams'"):
        ask("a", num_beams=2)
    with pytest.raises(prisme_hf.PrismeError, match="a prompt is a text"):
        ask(" ")
