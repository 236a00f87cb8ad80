"""Servers of this file's own, on free loopback ports, asked by the `openai` client and lm-eval."""

import json
import math
import re
import shutil
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from typing import NamedTuple

import openai
import pytest
import uvicorn
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support import copy_task, randomised, save_base, start

import prisme_hf
from prisme_hf.api.generate import answer
from prisme_hf.inference.decoding import Token
from prisme_hf.inference.loading import load_system, read_lm
from prisme_hf.serving import requests
from prisme_hf.serving.app import MAX_BODY_BYTES, make_app
from prisme_hf.serving.listening import listener_on, url_of
from prisme_hf.serving.models import load_models
from prisme_hf.serving.scheduler import Capacity
from prisme_hf.serving.transcript import Transcript

CHAT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% if terse %}ok {% endif %}{% endif %}"
)
KEY = "a key of this test"
PROMPT = copy_task(1)[0]["prompt"]
ASKED = [{"role": "user", "content": PROMPT}]
RENDERED = f"user: {PROMPT}<end>assistant: "
LABELS = ("red", "red fox", "blue")


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two of one backbone, and a third whose answers are labels."""
    folder = tmp_path_factory.mktemp("served")
    base = save_base(folder / "base", chat_template=CHAT)
    for name in "ab":
        randomised(read_lm(base), "adapter", looks_back=False).save_pretrained(folder / name)
    labelled = shutil.copytree(folder / "a", folder / "c")
    replace(load_system(labelled).prompting, labels=LABELS).save(labelled)
    return [str(folder / name) for name in "abc"]


@pytest.fixture(scope="module")
def models(adapters):
    return load_models(adapters, None, "uniform", 3)


def client_of(url, key=KEY):
    direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct, timeout=60)


class Server(NamedTuple):
    client: openai.OpenAI
    model: str

    def chat(self, **fields):
        fields = {"model": self.model, "messages": ASKED, "max_tokens": 6} | fields
        return self.client.chat.completions.create(**fields)

    def said(self, **fields):
        reply = self.chat(**fields)
        if fields.get("stream"):
            return "".join(chunk.choices[0].delta.content for chunk in reply)
        return reply.choices[0].message.content

    def complete(self, **fields):
        fields = {"model": self.model, "prompt": RENDERED, "max_tokens": 6} | fields
        return self.client.completions.create(**fields)

    def send(self, path, body=None, key=KEY):
        """The connection, whose reply is still to be read."""
        link = HTTPConnection("127.0.0.1", self.client.base_url.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        link.request(
            "GET" if body is None else "POST", path, body, {"Authorization": f"Bearer {key}"}
        )
        return link

    def fetch(self, *arguments, **options):
        link = self.send(*arguments, **options)
        reply = link.getresponse()
        text = reply.read().decode()
        link.close()
        return reply.status, text

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"prisme_{name}", labels))

    def wait_for(self, name, value, **labels):
        for _ in range(6000):
            if self.metric(name, **labels) == value:
                return
            time.sleep(0.01)
        pytest.fail(f"{name} never became {value}")


@contextmanager
def serving(models, capacity):
    with listener_on("127.0.0.1", 0, may_be_public=False) as listener:
        server = uvicorn.Server(uvicorn.Config(make_app(models, capacity, KEY), log_level="error"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Server(client_of(url_of(listener)), next(iter(models)))
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture(scope="module")
def server(models):
    with serving(models, Capacity(8, 4096, 64)) as running:
        yield running


@pytest.fixture(scope="module")
def system(models, server):
    return models[server.model].system


def alone(system, budget=3, prompt=PROMPT):
    dial = system.dial("uniform", budget) if system.thinks else system.dial()
    return answer(system, prompt, dial, 6)


@contextmanager
def before_each_pass(system, hook):
    decoder = system.backbone.model
    with decoder.register_forward_pre_hook(
        lambda _, __, kw: hook(kw["input_ids"]), with_kwargs=True
    ):
        yield


def test_many_clients_adapters_and_budgets_get_generates_answers(server, models, adapters):
    *_, backbone = names = [model.id for model in server.client.models.list()]
    assert names == [*adapters, adapters[0].removesuffix("a") + "base"]
    assert server.client.models.retrieve(backbone).id == backbone
    assert len({served.system.backbone.model for served in models.values()}) == 1
    asked = [(name, budget) for name in adapters[:2] for budget in range(5)] + [(backbone, 0)]

    def ask(name, budget):
        messages = [{"role": "user", "content": PROMPT[budget:]}]
        options = {"stream": bool(budget % 2), "extra_body": {"budget": budget}}
        return server.said(model=name, messages=messages, **options)

    with ThreadPoolExecutor(len(asked)) as pool:
        said = list(pool.map(ask, *zip(*asked, strict=True)))
    assert said == [alone(models[name].system, n, PROMPT[n:]).text for name, n in asked]
    assert len(set(said)) > 6
    (row,) = prisme_hf.predict(adapters[0], [{"messages": ASKED}], budget=0, max_new_tokens=6)
    assert row["prediction"] == said[0].strip()


def test_the_dial_and_the_usage_on_every_route(server, system):
    expected = alone(system)
    usage = server.chat().usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_ids), 6)
    assert usage.actions == sum(expected.actions) > 0
    assert usage.total_tokens == usage.prompt_tokens + 6
    *_, last = server.chat(stream=True, stream_options={"include_usage": True})
    assert last.usage == usage == server.complete().usage and not last.choices
    for effort, budget in (("none", 0), ("low", 2), ("high", 8)):
        assert server.said(reasoning_effort=effort) == alone(system, budget).text
    assert server.complete(extra_body={"budget": 5}).choices[0].text == alone(system, 5).text
    options = {"model": server.model, "reasoning": {"effort": "minimal"}, "max_output_tokens": 6}
    response = server.client.responses.create(input=PROMPT, **options)
    assert response.output_text == alone(system, 1).text
    assert response.usage.actions == sum(alone(system, 1).actions)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_response_streams_through_the_clients_own_helper(server, adapters, monkeypatch):
    monkeypatch.setattr("prisme_hf.inference.texts.SHUT_BELOW", -math.inf)
    parts = [{"role": "user", "content": [{"type": "input_text", "text": PROMPT}]}]
    with server.client.responses.stream(
        model=adapters[2], input=parts, instructions="Hi"
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_text == "".join(deltas) in LABELS


def test_a_label_comes_with_its_probability(server, models, adapters, monkeypatch):
    monkeypatch.setattr("prisme_hf.inference.texts.SHUT_BELOW", -math.inf)
    expected = answer(models[adapters[2]].system, PROMPT, models[adapters[2]].dial)
    (choice,) = server.chat(model=adapters[2], max_tokens=None).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert choice.probability == pytest.approx(expected.probability) and expected.text in LABELS


def test_choices_seeds_biases_and_penalties(server, system):
    def texts(**fields):
        return [choice.message.content for choice in server.chat(temperature=2, **fields).choices]

    first, second = texts(n=2, seed=1)
    assert texts(seed=1) == [first] and len({first, second, *texts(seed=2)}) == 3
    (four,) = system.tokenizer.encode("4")
    assert server.said(logit_bias={four: 100}) == "444444"
    digits = {system.tokenizer.encode(digit)[0]: 100 for digit in "0123456789"}
    for penalty in ("frequency_penalty", "presence_penalty"):
        runs = [server.said(logit_bias=digits, max_tokens=12, **{penalty: by}) for by in (-2, 2)]
        assert len(set(runs[0])) < len(set(runs[1]))
    reply = server.chat(max_tokens=10**6, logit_bias={four: 100}, reasoning_effort="none")
    assert reply.usage.total_tokens == 128 and reply.choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer_before_itself(server, stream):
    whole = server.said(max_tokens=12)
    stop = whole[len(whole) // 2 :][:3]
    assert server.said(max_tokens=12, stop=["", stop], stream=stream) == whole.partition(stop)[0]
    assert server.chat(max_tokens=12, stop=stop).choices[0].finish_reason == "stop"


def test_lists_of_prompts_token_ids_echo_and_logprobs(server, system):
    ids = system.tokenizer.encode(RENDERED)
    by_text = server.complete(prompt=["Code:", RENDERED], n=2).choices
    assert [choice.index for choice in by_text] == [0, 1, 2, 3]
    assert by_text[3].text == server.complete(prompt=ids).choices[0].text != by_text[1].text
    (echoed,) = server.complete(prompt=[ids], echo=True, logprobs=2, max_tokens=0).choices
    found = echoed.logprobs
    assert echoed.text == RENDERED == "".join(found.tokens) and found.token_logprobs[0] is None
    assert all(map(RENDERED.startswith, found.tokens, found.text_offset))
    chunks = list(server.complete(echo=True, logprobs=2, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == RENDERED + by_text[3].text
    streamed = [p for chunk in chunks for p in chunk.choices[0].logprobs.token_logprobs]
    content = server.chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [token.logprob for token in content] == pytest.approx(streamed[len(ids) :], abs=1e-4)
    assert all(token.logprob == token.top_logprobs[0].logprob for token in content)


def test_lm_eval_gets_the_scores_of_the_model_run_directly(server, system, adapters, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(system.model.config, "router", "uniform")
    monkeypatch.setattr(system.model.config, "budget", 3)
    direct = HFLM(system.model, tokenizer=load_system(adapters[0]).tokenizer, max_length=128)
    served = LocalCompletionsAPI(
        f"{server.client.base_url}completions",
        "huggingface",
        model=server.model,
        tokenizer=system.tokenizer.name_or_path,
        header={"Authorization": f"Bearer {KEY}"},
        batch_size=3,
        max_length=128,
    )
    rows = copy_task(4)
    scored = [Instance("loglikelihood", {}, (r["prompt"], f" {r['answer']}."), 0) for r in rows]
    ours, theirs = (sum(lm.loglikelihood(scored), ()) for lm in (served, direct))
    assert ours == pytest.approx(theirs, abs=1e-3)
    options = {"until": ["x"], "max_gen_toks": 5, "do_sample": False}
    asked = [Instance("generate_until", {}, (row["prompt"], options), 0) for row in rows]
    assert served.generate_until(asked) == direct.generate_until(asked)


def test_template_settings_typed_tokens_and_empty_fields(server, system):
    def prompt_tokens(text=PROMPT, **fields):
        messages = [{"role": "user", "content": text}]
        return server.chat(messages=messages, extra_body=fields).usage.prompt_tokens

    terse = prompt_tokens(chat_template_kwargs={"terse": True})
    assert terse == len(system.tokenizer.encode(RENDERED + "ok ")) > prompt_tokens()
    assert prompt_tokens("a<end>") > prompt_tokens("a") + 1
    empty = {"tools": [], "stop": "", "suffix": None, "logit_bias": {}, "temperature": None}
    assert server.said(extra_body=empty | {"response_format": {"type": "text"}}) == server.said()


REFUSED = [
    ("chat/completions", {"budget": 9}, "budget: unknown budget 9"),
    ("chat/completions", {"budget": "4"}, "budget: "),
    ("chat/completions", {"router": "best"}, "router: unknown router"),
    ("chat/completions", {"reasoning_effort": "lots"}, "reasoning_effort: unknown"),
    ("chat/completions", {"reasoning_effort": "low", "budget": 8}, "give only one"),
    ("chat/completions", {"max_tokens": 0}, "max_tokens: "),
    ("chat/completions", {"n": 65}, "n: 65 answers"),
    ("chat/completions", {"top_logprobs": 2}, "top_logprobs: "),
    ("chat/completions", {"logit_bias": {"9999": 1}}, "logit_bias: 9999 is not a token"),
    ("chat/completions", {"messages": []}, "messages: this field is missing"),
    ("chat/completions", {"messages": [{"role": "robot", "content": "x"}]}, "unknown role"),
    ("chat/completions", {"messages": [{"role": "user", "content": "x " * 200}]}, "of 128"),
    ("chat/completions", {"messages": [ASKED[0] | {"audio": {"id": "1"}}]}, "'audio'"),
    ("chat/completions", {"tools": [{"type": "function"}]}, "tools: "),
    ("chat/completions", {"response_format": {"type": "json_object"}}, "response_format: "),
    ("chat/completions", {"chat_template_kwargs": {"tokenize": True}}, "no setting 'tokenize'"),
    ("chat/completions", {"chat_template_kwargs": {"terse": "<end>"}}, "plain words"),
    ("chat/completions", {"budgte": 2}, "budgte: "),
    ("completions", {"prompt": [[1], []]}, "prompt: the prompt is empty"),
    ("completions", {"prompt": [-1]}, "prompt: -1 is not a token"),
    ("completions", {"prompt": "\ud83d"}, "JSON"),
    ("completions", {"suffix": "x"}, "suffix: "),
    ("responses", {"previous_response_id": "resp_1"}, "previous_response_id: "),
    ("responses", {"reasoning": {"summary": "auto"}}, "reasoning.summary: "),
    ("responses", {"store": True}, "store: "),
]
VALID = {
    "chat/completions": {"messages": ASKED, "max_tokens": 2},
    "completions": {"prompt": PROMPT, "max_tokens": 2},
    "responses": {"input": PROMPT, "max_output_tokens": 2},
}


@pytest.mark.parametrize(("route", "fields", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_bad_request_gets_400_and_its_cause(server, route, fields, message):
    status, text = server.fetch(f"/v1/{route}", VALID[route] | fields | {"stream": True})
    assert status == 400 and message in json.loads(text)["error"]["message"]


def test_no_value_of_any_field_is_an_internal_error(server):
    kinds = (requests.ChatRequest, requests.CompletionRequest, requests.ResponseRequest)
    values = [-1, 1e-320, 10**30, True, "é", [0], [[10**30]], [{"role": []}], {"0": 1}]
    for (route, valid), kind in zip(VALID.items(), kinds, strict=True):
        for name in kind.model_fields.keys() - {"max_tokens", "max_output_tokens"}:
            for value in values:
                status, text = server.fetch(f"/v1/{route}", valid | {"budget": 1, name: value})
                assert status in (200, 400, 404), (route, name, value, text)


def test_keys_sizes_and_unknown_names(server):
    assert server.fetch("/health", key="")[0] == 200
    assert server.fetch("/metrics", key="é")[0] == 401
    with pytest.raises(openai.AuthenticationError):
        client_of(server.client.base_url, "another").models.list()
    with pytest.raises(openai.NotFoundError, match="choose from"):
        server.chat(model="another")
    assert server.fetch("/v1/completions", {"prompt": "x" * MAX_BODY_BYTES})[0] == 413
    assert server.fetch("/v1/completions", "[" * 9999)[0] == 400
    assert json.loads(server.fetch("/v1/embeddings", {})[1])["error"]["message"] == "Not Found"
    _, stream = server.fetch("/v1/completions", VALID["completions"] | {"stream": True})
    assert stream.endswith("\n\ndata: [DONE]\n\n")


def test_a_short_request_overtakes_a_long_one_and_a_client_that_leaves_frees_its_place(
    models, system
):
    permits = threading.Semaphore(0)  # for passes of the backbone
    passes = []

    def wait(ids):
        assert permits.acquire(timeout=60)
        passes.append(tuple(ids.shape))

    long = {"prompt": [5], "max_tokens": 100, "logit_bias": {"9": 100}}
    with serving(models, Capacity(2, 4096, 2)) as server, before_each_pass(system, wait):
        first = server.send("/v1/completions", long)
        server.wait_for("running", 1)
        short = server.send("/v1/completions", long | {"prompt": [6, 7], "max_tokens": 2})
        server.wait_for("waiting", 1)
        third = server.send("/v1/completions", long | {"stream": True})
        server.wait_for("waiting", 2)
        assert server.fetch("/v1/completions", long)[0] == 429
        permits.release(4)
        assert short.getresponse().status == 200
        assert passes == [(1, 1), (1, 1), (1, 2), (2, 1)]
        server.wait_for("waiting", 0)
        for link in (first, short, third):
            link.close()
        server.wait_for("requests_total", 2, status="499")
        assert server.metric("running") == 0
        permits.release(100)
        assert server.complete(max_tokens=1).usage.completion_tokens == 1
        assert len(passes) == 6


def test_a_prompt_that_breaks_the_model_harms_no_other(server, system):
    def fail(ids):
        if ids.shape[1] == 77:
            raise MemoryError

    expected = server.said(max_tokens=30)
    with before_each_pass(system, fail):
        chunks = server.chat(max_tokens=30, stream=True)
        opening = next(chunks), next(chunks)
        with pytest.raises(openai.InternalServerError, match="MemoryError"):
            server.complete(prompt=[5] * 77)
        assert "".join(c.choices[0].delta.content for c in (*opening, *chunks)) == expected


@given(
    text=st.lists(st.sampled_from(["a", " ", "é", "語", "</t>", "ab"]), max_size=9).map("".join),
    stops=st.lists(st.sampled_from(["ab", "é語", " a "]), max_size=1),
    marker=st.sampled_from([None, "</t>"]),
)
def test_the_pieces_of_a_stream_make_up_the_whole_answer(system, text, stops, marker):
    transcript = Transcript(system, stops, marker)
    ids = system.tokenizer.encode(text)
    said = ""
    for number, token in enumerate(ids, 1):
        if not transcript.has_met_stop:
            transcript.add(Token(token, 0))
            said += transcript.release(number == len(ids))[0]
    expected = text.partition(marker)[2].lstrip() if marker and marker in text else text
    assert said == (expected.partition(*stops)[0] if stops else expected)


def test_mistakes_at_the_start_end_in_one_line(prisme, adapters, base, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        prisme("serve", adapters[0], "--port", busy.getsockname()[1], refused="already in use")
    serve = ["serve", "--port", 0, adapters[0]]
    prisme(*serve, "--budget", 12, refused="unknown budget")
    prisme(*serve, "--host", "0.0.0.0", refused="set --api-key")  # before any socket is opened
    prisme(*serve, base, refused="is not a PRISME adapter")
    prisme_hf.to_adapter(prisme_hf.PrismeForCausalLM.from_backbone(read_lm(base))).save_pretrained(
        tmp_path
    )
    prisme(*serve, tmp_path, refused="belongs to another backbone")


def test_the_command_reads_its_key_and_finishes_its_requests_when_stopped(adapters, system):
    process = start("-m", "prisme_hf", "serve", adapters[0], "--port", 0, PRISME_API_KEY=KEY)
    try:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if url := re.search(r"http://127\.0\.0\.1:\d+/v1", line):
                break
        assert url, "".join(lines)
        server = Server(client_of(url[0]), adapters[0])
        assert server.fetch("/v1/models", key="another")[0] == 401
        (four,) = system.tokenizer.encode("4")
        chunks = server.complete(prompt=[5], max_tokens=120, logit_bias={four: 100}, stream=True)
        process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in chunks) == "4" * 120
        assert "Traceback" not in process.communicate(timeout=60)[0]
    finally:
        process.kill()


def test_a_second_question_reuses_the_document_and_gets_the_same_answer(server):
    def ask(question, key):
        messages = [{"role": "user", "content": f"{PROMPT * 5} {question}"}]
        reply = server.chat(messages=messages, prompt_cache_key=key, safety_identifier="someone")
        return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens

    assert ask("Why?", "ours")[1] == 0
    (said, cached), (expected, uncached) = ask("How?", "ours"), ask("How?", "theirs")
    assert said == expected and cached >= 32 and uncached == 0


def test_an_echo_is_scored_once_for_all_its_choices(server):
    fields = {"echo": True, "logprobs": 20, "max_tokens": 0}
    one, many = (server.complete(n=n, **fields) for n in (1, 12))
    assert one.usage.actions == many.usage.actions > 0
    first = many.choices[0].logprobs
    assert first.token_logprobs[1:] == pytest.approx(one.choices[0].logprobs.token_logprobs[1:])
    assert all(choice.logprobs == first for choice in many.choices)


def test_a_stalled_upload_is_given_up(server, monkeypatch):
    monkeypatch.setattr("prisme_hf.serving.app.MAX_BODY_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.client.base_url.port), 60) as link:
        headers = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 50"
        link.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
        assert link.makefile().read().startswith("HTTP/1.1 408")  # and then it is closed


def test_a_thought_that_is_cut_short_is_not_served(models, system):
    thinker = replace(system, prompting=replace(system.prompting, answer_marker="FINAL:"))
    served = {"thinker": next(iter(models.values()))._replace(system=thinker)}
    (four,) = system.tokenizer.encode("4")
    with serving(served, Capacity(2, 4096, 2)) as server:
        (choice,) = server.chat(logit_bias={four: 100}).choices
        assert (choice.message.content, choice.finish_reason) == ("", "length")
        assert server.said(logit_bias={four: 100}, stream=True) == ""


@pytest.mark.parametrize("stream", [False, True])
def test_evidence_has_offsets_into_the_message_that_holds_it(server, stream):
    messages = [{"role": "system", "content": "Al is in. Bo is out. Cy is up."}, *ASKED]
    reply = server.chat(messages=messages, stream=stream, extra_body={"evidence": True})
    evidence = (list(reply)[-1] if stream else reply).choices[0].evidence
    assert evidence
    for each in evidence:
        assert messages[each["message"]]["content"][each["start"] : each["end"]] == each["text"]
    assert "evidence" not in server.chat(messages=messages).choices[0].model_extra


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"prompt": "a. b?", "budget": 0}])
def test_evidence_needs_a_text_and_an_action(server, fields):
    with pytest.raises(openai.BadRequestError, match="evidence needs"):
        server.complete(extra_body=fields | {"evidence": True})
