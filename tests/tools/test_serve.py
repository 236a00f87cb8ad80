"""A server of this test's own, on a free loopback port, asked by the real `openai` client."""

import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support import copy_task, randomised, save_base, small_tokenizer, start
from transformers import AutoModelForCausalLM

from prisme_hf.data.examples import Example
from prisme_hf.data.prompting import Prompting
from prisme_hf.scoring.loading import load_system
from prisme_hf.tools.answer import answer

CHAT = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"  # noqa: E501
PROMPT = copy_task(1)[0]["prompt"]
ASKED = [{"role": "user", "content": PROMPT}]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    base = save_base(folder / "base", chat_template=CHAT)
    randomised(AutoModelForCausalLM.from_pretrained(base), "adapter").save_pretrained(folder / "a")
    return str(folder / "a")


@pytest.fixture(scope="module")
def offline(adapter):
    system = load_system(adapter)
    return lambda budget: answer(system, PROMPT, system.dial(None, budget), 6).text


@pytest.fixture(scope="module")
def client(adapter):
    server = start("-m", "prisme_hf", "serve", adapter, "--port", 0, "--budget", 3)
    try:
        lines = []
        for line in server.stdout:
            lines.append(line)
            if url := re.search(r"http://127\.0\.0\.1:\d+/v1", line):
                break
        assert url, "".join(lines)
        direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
        yield openai.OpenAI(base_url=url[0], api_key="none", max_retries=0, http_client=direct)
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.communicate(timeout=60)[0]
    finally:
        server.kill()


def chat(client, adapter, **fields):
    fields = {"model": adapter, "messages": ASKED, "max_tokens": 6} | fields
    reply = client.chat.completions.create(**fields)
    if fields.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def test_eight_clients_at_once_get_the_offline_answers(client, adapter, offline):
    def ask(budget):
        return chat(client, adapter, stream=bool(budget % 2), extra_body={"budget": budget})

    with ThreadPoolExecutor(8) as pool:
        served = list(pool.map(ask, range(8)))
    # A stream withholds a last character that is only half written.
    assert [text.rstrip("\ufffd") for text in served] == [
        offline(n).rstrip("\ufffd") for n in range(8)
    ]
    assert len(set(served)) > 4


def test_the_default_budget_and_reasoning_efforts(client, adapter, offline):
    assert [model.id for model in client.models.list()] == [adapter]
    assert chat(client, adapter) == offline(3)
    for effort, budget in (("none", 0), ("low", 2), ("high", 8)):
        assert chat(client, adapter, reasoning_effort=effort) == offline(budget)
    options = {"model": adapter, "reasoning": {"effort": "minimal"}, "max_output_tokens": 6}
    assert client.responses.create(input=PROMPT, **options).output_text == offline(1)
    options = {"model": adapter, "max_tokens": 6, "extra_body": {"budget": 5}}
    reply = client.completions.create(prompt=f"user: {PROMPT}<end>assistant: ", **options)
    assert reply.choices[0].text == offline(5)


def test_a_temperature_samples_and_an_answer_ends_with_the_context(client, adapter):
    first, again, other = (chat(client, adapter, temperature=2, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    reply = client.chat.completions.create(model=adapter, messages=ASKED, max_tokens=10**6)
    assert reply.usage.total_tokens == 128 and reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"budget": 9}, "unknown budget 9"),
        ({"budget": "4"}, "unknown budget '4'"),
        ({"router": "best"}, "unknown router"),
        ({"reasoning_effort": "lots"}, "unknown reasoning effort"),
        ({"reasoning_effort": "low", "budget": 8}, "give only one"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2}, "n: "),
        ({"messages": []}, "has no messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "unknown role"),
        ({"messages": [{"role": "user", "content": "x " * 200}]}, "at most 128"),
        ({"tools": 5}, "must be a list"),
        ({"model": "another"}, "pinned to"),
        ({"budgte": 2}, "budgte"),
    ],
)
def test_a_bad_request_gets_a_4xx_that_names_the_cause(client, adapter, stream, fields, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        chat(client, adapter, stream=stream, extra_body=fields)
    assert refusal.value.status_code in (400, 422)


def test_a_busy_port_or_a_bad_dial_ends_in_one_line(prisme, adapter):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        prisme("serve", adapter, "--port", busy.getsockname()[1], refused="already in use")
    prisme("serve", adapter, "--budget", 12, refused="unknown budget")


@pytest.mark.parametrize(("script", "seen"), [(False, "Hi"), (True, "User: Hi\nAssistant:\n")])
def test_without_a_template_a_lone_message_is_asked_as_in_training(script, seen):
    tokenizer = small_tokenizer()
    prompting = Prompting(script=script)
    ids = prompting.encode_asked(tokenizer, Example("", [{"role": "user", "content": "Hi"}], ""))
    assert tokenizer.decode(ids) == seen and [ids] == prompting.encode_prompts(tokenizer, ["Hi"])
