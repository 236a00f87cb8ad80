"""A task's conversations after other turns, and in other words."""

import pytest
from support import small_tokenizer

from prisme_hf.data.examples import Example
from prisme_hf.data.generated_negatives import REQUESTS, packaged_lines
from prisme_hf.data.prompting import Prompting
from prisme_hf.data.variants import Variants

TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
TEMPLATE = TURNS + "{% if add_generation_prompt %}assistant:{% endif %}"
NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}"
ONE_TURN = "{{ raise_exception('no') if messages | length > 2 else '' }}"
TASK = [Example(str(n), f"Kindly copy this number\n{n}", f"n{n}") for n in range(60)]
OTHERS = packaged_lines(REQUESTS)[:12]


def variants_of(task=TASK, template=TEMPLATE, context=None):
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = template
    prompting = Prompting.for_tokenizer(tokenizer)
    requests = prompting.encode(tokenizer, [Example("", text, "Well") for text in OTHERS])
    return Variants(task, requests, prompting, tokenizer, context)


def turns_in(rows, variants):
    """Each row's turns, as `role:content`."""
    texts = (variants.tokenizer.decode(rows.row(row)) for row in range(len(rows)))
    return [text.split("<end>")[:-1] for text in texts]


def bare(examples, variants):
    return variants.prompting.encode(variants.tokenizer, examples)


def with_turns(*roles):
    before = [{"role": role, "content": "Mine"} for role in roles]
    return [Example(e.id, before + e.turns(), e.answer) for e in TASK]


def test_some_conversations_get_an_opening_and_all_keep_their_request_and_answer():
    variants = variants_of()
    rows = variants.with_openings(TASK)
    openings = []
    for example, turns in zip(TASK, turns_in(rows, variants), strict=True):
        *opening, request, answer = turns
        assert (request, answer) == (f"user:{example.prompt}", f"assistant:{example.answer}")
        assert answer not in opening
        openings.append("|".join(opening))
    assert (rows.answer_lengths == bare(TASK, variants).answer_lengths).all()
    for kind in ("system:", "assistant:n", "assistant:Well"):
        assert 5 < sum(kind in opening for opening in openings) < 30
    assert openings.count("") > 15
    assert variants.with_openings(TASK[7:20]).digest() == rows[7:20].digest()


def test_a_users_system_prompt_stays_first_and_alone():
    variants = variants_of(task := with_turns("system"))
    conversations = turns_in(variants.with_openings(task), variants)
    assert {len(turns) for turns in conversations} == {3, 5}
    for turns in conversations:
        assert [turn for turn in turns if turn.startswith("system")] == turns[:1] == ["system:Mine"]
    assert "system:Mine" not in str(turns_in(variants.other_requests(), variants))
    assert {turns[0] for turns in turns_in(variants.reworded(), variants)} == {"system:Mine"}


@pytest.mark.parametrize(
    ("task", "template"),
    [
        pytest.param(with_turns("user", "assistant"), TEMPLATE, id="several turns"),
        pytest.param(TASK, None, id="plain prompts"),
        pytest.param([Example("", "", "A")], TEMPLATE, id="plain text"),
        pytest.param(TASK, ONE_TURN + TEMPLATE, id="a template for one turn"),
    ],
)
def test_other_data_stays_as_it_is(task, template):
    variants = variants_of(task, template)
    assert variants.with_openings(task).digest() == bare(task, variants).digest()
    assert variants.reworded() is None


def test_no_variant_is_refused_by_the_template_or_is_too_long_for_the_context():
    variants = variants_of(template=NO_SYSTEM + TEMPLATE, context=75)
    rows = variants.with_openings(TASK)
    assert {len(turns) for turns in turns_in(rows, variants)} == {2, 4}
    assert max(rows.lengths.max(), variants.other_requests()[len(OTHERS) :].lengths.max()) <= 75
    assert variants_of().with_openings(TASK).lengths.max() > 75


def test_the_gate_meets_other_requests_after_the_task_and_in_its_manner():
    variants = variants_of()
    conversations = turns_in(variants.other_requests(), variants)
    assert {turns[-2] for turns in conversations} == {f"user:{text}" for text in OTHERS}
    assert sorted(map(len, conversations)) == [2] * 12 + [3] * 3 + [4] * 9
    for first, *_, answer in conversations:
        assert answer.startswith("assistant:n") == first.startswith("user:Kindly")


def test_a_rewording_keeps_half_of_the_wording_and_all_that_is_the_rows_own():
    variants = variants_of()
    conversations = turns_in(variants.reworded(), variants)
    for example, (request, answer) in zip(TASK, conversations, strict=True):
        words = request.removeprefix("user:").replace(":", "").split()
        assert len(words) == 3 and example.id in words and set(words) < set(example.prompt.split())
        assert answer == f"assistant:{example.answer}"
