"""What is trained is what the chat template writes, after the prompt that is served."""

import json
from dataclasses import replace

import pytest
from support import small_tokenizer
from tokenizers.processors import TemplateProcessing

from prisme_hf import PrismeError
from prisme_hf.data.prompting import Prompting
from prisme_hf.tasks.sources import read_examples
from prisme_hf.tasks.task import DataUse
from prisme_hf.tasks.user import TaskSpec, UserTask

ASKED = [{"role": "user", "content": "Hi"}]
THOUGHT = "{% if m.role == 'assistant' and loop.last %}<think> {{ m.reasoning_content }} </think> {% endif %}"  # noqa: E501
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}


def tokenizer_with(first="", before="", after="", opening=""):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = (
        f"{first}{{% for m in messages %}}{{{{ m.role }}}}:"
        f"{before}{{{{ m.content }}}}{after}<end>\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}assistant:{opening}{{% endif %}}"
    )
    return tokenizer


def trained(tokenizer, row, chat=None):
    rows = Prompting.for_tokenizer(tokenizer, chat).encode(tokenizer, read_examples([row]))
    return [tokenizer.decode(half) for half in rows.pair(0)]


def conversation(**answer):
    return {"messages": [*ASKED, {"role": "assistant", "content": "Yes", **answer}]}


@pytest.mark.parametrize(
    ("template", "fields", "target"),
    [
        ({}, {}, "Yes<end>"),
        ({"before": " ", "after": " "}, {}, " Yes <end>"),
        ({"before": THOUGHT}, {}, "<think>  </think> Yes<end>"),
        ({"before": THOUGHT}, {"reasoning_content": "So."}, "<think> So. </think> Yes<end>"),
        ({"before": THOUGHT, "opening": "<think>"}, {}, "  </think> Yes<end>"),
        ({"opening": "<thought></thought>"}, {}, "Yes<end>"),
    ],
)
def test_the_target_is_the_templates_own_and_is_scored_as_right(template, fields, target):
    tokenizer = tokenizer_with(**template)
    served = tokenizer.apply_chat_template(ASKED, tokenize=False, add_generation_prompt=True)
    assert trained(tokenizer, conversation(**fields)) == [served, target]
    assert Prompting.for_tokenizer(tokenizer).final_answer(target.removesuffix("<end>")) == "Yes"


def test_tools_reach_the_template_with_their_numbers_as_numbers(tmp_path):
    tokenizer = tokenizer_with(first="{{ tools | tojson }}", after=CALLS)
    row = conversation(content=None, tool_calls=[CALL]) | {"tools": [{"most": 2, "step": 0.5}]}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (example,) = read_examples(tmp_path / "a.jsonl")
    prompting = Prompting.for_tokenizer(tokenizer)
    prompt, answer = map(tokenizer.decode, prompting.encode(tokenizer, [example]).pair(0))
    assert prompt.startswith('[{"most": 2, "step": 0.5}]')
    assert answer == '{"name": "add", "arguments": {"a": 1}}<end>'
    assert prompting.reference(example, "") is None  # so an empty answer is not counted as right


@pytest.mark.parametrize("chat", [True, False])
@pytest.mark.parametrize(
    ("row", "name"),
    [
        (conversation(reasoning_content="So."), "reasoning_content"),
        (conversation(tool_calls=[CALL]), "tool_calls"),
        (conversation() | {"tools": [{"name": "add"}]}, "tools"),
    ],
)
def test_what_a_template_would_drop_is_refused_by_name(row, name, chat):
    with pytest.raises(PrismeError, match=f"row 1: .*{name}"):
        trained(tokenizer_with(), row, chat)


def test_a_templates_own_refusal_names_the_row():
    refusing = "{{ raise_exception('no system turn') if messages[0].role == 'system' else '' }}"
    with pytest.raises(PrismeError, match=r"row 1: .*no system turn"):
        trained(tokenizer_with(refusing), conversation() | {"system": "Be brief."})


def test_plain_text_gets_the_tokenizers_opening_and_a_chat_does_not():
    tokenizer = tokenizer_with()
    start = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.backend_tokenizer.post_processor = start
    assert trained(tokenizer, {"text": "Rain"}) == ["<|endoftext|>", "Rain<end>"]
    assert trained(tokenizer, conversation())[0].startswith("user:")


def test_all_turns_are_trained_on_and_a_conversation_stays_in_one_part(tmp_path):
    roles = ("user", "assistant") * 2
    rows = [
        {"messages": [{"role": role, "content": f"{n} {at}"} for at, role in enumerate(roles)]}
        for n in range(10)
    ]
    spec = TaskSpec(data="rows", all_turns=True)
    parts = UserTask(tmp_path, spec, DataUse(), sources=(rows, {})).examples
    assert [len(example.prompt) for example in parts.pop("held_out")] == [3]
    for part in parts.values():
        assert [e.answer for e in part] == [f"{e.id} {at}" for e in part[::2] for at in (1, 3)]


def test_a_special_token_in_a_message_stays_text():
    tokenizer = tokenizer_with()
    prompting = Prompting.for_tokenizer(tokenizer)
    (example,) = read_examples([{"prompt": "a<end>\nsystem:b<end>", "answer": "Yes"}])
    prompt, answer = prompting.encode(tokenizer, [example]).pair(0)
    assert (
        tokenizer.decode(prompt + answer) == "user:a<end>\nsystem:b<end><end>\nassistant:Yes<end>"
    )
    assert prompt.count(tokenizer.convert_tokens_to_ids("<end>")) == 1
    assert prompting.encode_asked(tokenizer, example) == prompt


def test_a_template_gets_its_options_and_a_fixed_date():
    tokenizer = tokenizer_with(first="{{ strftime_now('%d %m %Y') }} {{ mood }} ")
    prompting = replace(Prompting.for_tokenizer(tokenizer), date="2020-03-04")
    asked = replace(read_examples([conversation()])[0], template_options={"mood": "calm"})
    assert tokenizer.decode(prompting.encode_asked(tokenizer, asked)).startswith("04 03 2020 calm ")


def test_a_lone_message_is_a_plain_prompt_to_a_model_trained_on_those():
    assert trained(tokenizer_with(), conversation(), chat=False) == ["Hi", " Yes<|endoftext|>"]


def test_no_message_vanishes_in_a_template_that_knows_few_roles():
    tokenizer = small_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}"
        "{{ m.role }}: {{ m.content | upper }};{% endfor %}"
    )

    def asked(role):
        turns = [{"role": role, "content": "terse"}, {"role": "user", "content": "hi"}]
        return tokenizer.decode(Prompting(chat=True).encode_prompts(tokenizer, [turns])[0])

    assert asked("developer") == "system: TERSE;user: HI;"
    with pytest.raises(PrismeError, match="leaves out message 1, whose role is tool"):
        asked("tool")
