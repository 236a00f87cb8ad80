"""Links, how far an action carries, salience, spellings, and the probe's votes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PeftModel
from support import EDITOR, assert_close, randomised, small_tokenizer, some_ids, tiny_lm
from transformers import AutoModelForCausalLM

from prisme_hf import PrismeForCausalLM, Router, to_adapter
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.model.links import Mentions, Near
from prisme_hf.model.probe import LabelProbe
from prisme_hf.model.salience import salience_logits

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture(scope="module")
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    return randomised(tiny_lm(), tuned=())


def memory_of(model, ids):
    features = torch.randn(*ids.shape, 4, 32, generator=torch.Generator().manual_seed(0))
    return model.editor.encode_tokens(model.backbone.lm_head.weight, ids, features, ids >= 0)


def marked_text(model, memory):
    column = torch.tensor([memory.length - 1])
    return model.editor.marks.text(memory, column * 0, column)


def with_salience(memory, is_salient):
    votes = torch.zeros_like(memory.votes)
    votes[..., 0] = torch.where(is_salient, 30.0, -30.0)
    return replace(memory, votes=votes)


def total_after(model, memory, budget=2):
    editor, last = model.editor, torch.tensor([memory.length - 1])
    start = editor.empty_workspace(memory, last * 0, last, torch.zeros(1, 32))
    *_, result = editor.actions(memory, start, Router(editor, None), budget)
    return result.workspace.total


@given(st.integers(0, 99), st.sampled_from([16, 32, 80]))
def test_a_near_link_is_the_product_of_the_gates_between_its_ends(seed, length):
    gates = torch.rand(1, length, 4, generator=torch.Generator().manual_seed(seed)) ** 0.05
    near = Near.of(gates.log())
    for start in range(length):
        values = torch.zeros(1, length, 4).index_fill(1, torch.tensor(start), 1)
        wanted = [
            gates[0, min(to, start) + 1 : max(to, start)].prod(0)
            * torch.tensor([start < to] * 2 + [start > to] * 2)
            for to in range(length)
        ]
        assert_close(near(values)[0], torch.stack(wanted))


@given(st.lists(st.integers(0, 3), min_size=2, max_size=24).filter(lambda keys: len(keys) % 2 == 0))
def test_mention_links_are_what_the_equations_say_and_stay_within_a_text(keys):
    half = len(keys) // 2
    weights, values = torch.rand(len(keys)), torch.randn(len(keys), 1)
    mentions = Mentions.of(torch.tensor(keys).view(1, 2, half), weights.view(2, half))
    previous, following = (mentions.adjacent(values, at) for at in mentions[:2])
    for to, key in enumerate(keys):
        text = range(to // half * half, to // half * half + half)
        others = [at for at in text if key and keys[at] == key and at != to]
        weighed = values[:, 0] * weights
        assert_close(previous[to, 0], weighed[[at for at in others if at > to][:1]].sum())
        assert_close(following[to, 0], weighed[[at for at in others if at < to][-1:]].sum())
        mean = weighed[others].sum() / weights[others].sum().clamp(min=1)
        assert_close(mentions.mean(values, 0)[to, 0], mean)
        strongest = ((2 * values[others, 0]).exp() * weights[others]).sum().log1p() / 2
        assert_close(mentions.strongest(values, 0)[to, 0], strongest)


def test_one_action_is_one_hop(model):
    """Statements of two words, which a hard gate keeps apart: 1 2 | 2 3 | 3 4 | 4 5."""
    memory = memory_of(model, torch.tensor([[1, 2, 11, 2, 3, 12, 3, 4, 13, 4, 5]]))
    memory.terms[0, :, -4:] = torch.where(memory.ids[0, :, None] > 10, -99.0, 0)
    memory.terms[0, 2::3, 8:16] = 0  # the bars say nothing
    text = marked_text(model, memory)
    marks = [text.first, text.first.clone()]
    marks[1][0, 10] += torch.randn(8)  # the first word
    reached = []
    for _ in range(4):
        marks = [model.editor.marks(m, text, torch.zeros(1, 16), torch.zeros(1, 8)) for m in marks]
        differs = (marks[0] - marks[1])[0, :11].flip(0).abs().amax(-1) > 1e-7
        reached.append(int(memory.ids[0, differs & (memory.ids[0] < 10)].max()))
        # Disturb anew what was reached: over four hops, one disturbance fades into rounding.
        marks[1][0, :11] += torch.randn(11, 8) * differs.flip(0)[:, None]
    assert reached == [2, 3, 4, 5]


@pytest.mark.parametrize(("window", "first_marked"), [(None, 0), (24, 576)])
def test_marks_reach_the_whole_text_or_the_window(window, first_marked):
    model = randomised(tiny_lm(), tuned=(), window=window)
    ids = some_ids(1, 600)
    ids[0, [first_marked, max(0, first_marked - 1), -1]] = 0
    memory = memory_of(model, ids)

    def changed_at(column):
        terms = memory.terms.clone()
        terms[0, column, :8] *= -1
        return total_after(model, replace(memory, terms=terms))

    assert not torch.equal(changed_at(first_marked), total_after(model, memory))
    if window:
        assert torch.equal(changed_at(first_marked - 1), total_after(model, memory))


@given(st.integers(0, 99))
def test_tokens_without_salience_get_no_mark_and_change_nothing(seed):
    model = randomised(tiny_lm(), tuned=())
    memory = memory_of(model, some_ids(1, 400, seed=seed) % 9)
    # Facts of five tokens each, whose phrases reach into no prose; and then a question.
    is_fact = (
        torch.rand(80, generator=torch.Generator().manual_seed(seed)) < 0.1
    ).repeat_interleave(5)
    is_fact[-40:] = True
    memory.words[0, 0::5], memory.words[0, 3::5], memory.words[0, 4::5] = 20, 21, 22
    is_fact[:5] = True
    buried = with_salience(memory, is_fact)
    alone = buried.map(lambda part: part[:, is_fact])
    alone = replace(alone, position_ids=torch.arange(alone.length)[None])
    assert marked_text(model, buried).first.shape[1] < is_fact.sum() + 16
    assert_close(total_after(model, buried), total_after(model, alone))


@pytest.mark.parametrize(("prose", "wanted"), [(1, 1), (32, 1), (48, 0.5), (64, 0), (200, 0)])
def test_an_editor_that_keeps_asides_marks_all_of_a_text_with_little_prose(prose, wanted):
    model = randomised(tiny_lm(), tuned=(), keeps_asides=True)
    memory = with_salience(memory_of(model, some_ids(1, 250)), torch.arange(250) >= prose)
    text = marked_text(model, memory)
    salience = torch.zeros(256).index_add(0, text.distance[0], text.salience[0, :, 0])
    assert_close(salience[:250].flip(0), torch.ones(250).where(torch.arange(250) >= prose, wanted))


def test_earlier_tokens_vote_on_salience_but_not_across_packed_texts():
    votes = torch.zeros(1, 20, 17)
    votes[0, 2, 9:] = votes[0, 12, 9:] = torch.arange(1.0, 9)
    position_ids = torch.cat([torch.arange(15), torch.arange(5)])[None]
    wanted = [0] * 3 + [1, 2, 3, 4, 5, 6, 7, 8] + [0, 0, 1, 2] + [0] * 5
    assert salience_logits(votes, position_ids)[0].tolist() == wanted


def test_looking_back_changes_nothing_until_it_is_trained_and_is_saved(tmp_path):
    model = PrismeForCausalLM.from_backbone(tiny_lm(), **EDITOR)
    for weight in model.editor.marks.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    ids = some_ids(2, 40)
    before = model(ids).logits
    model.editor.expect_prose()
    assert_close(model(ids).logits, before)
    model.editor.marks.salience.vote_on_later.weight.data.normal_()
    after = model(ids).logits
    assert not torch.allclose(after, before, atol=1e-4)
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, after)


def test_a_phrase_is_of_words_whatever_their_pieces(speller):
    tokenizer, model = speller
    ids = tokenizer(" met,marie met, Marie Mario Marie", return_tensors="pt").input_ids
    memory = memory_of(model, ids)
    words, pairs, *_ = marked_text(model, memory).mentions.groups
    last, middle, first = (words == words[0]).nonzero()[:, 0]
    assert memory.pieces[0].flip(0)[first] != memory.pieces[0].flip(0)[middle]
    assert pairs[first] == pairs[middle] != pairs[last]


@pytest.fixture(scope="module")
def speller():
    tokenizer = train_tokenizer(["so Marie met Mario , a A 12 é Mar ie"] * 50, 290)
    lm = tiny_lm(vocab_size=len(tokenizer) + 3)
    return tokenizer, PrismeForCausalLM.from_backbone(
        lm, tokenizer=tokenizer, **EDITOR | {"code_size": 32}
    )


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("Marie", "so Marie", True),
        ("so marie", "so Marie", True),
        ("so Mario", "so Marie", False),
        ("so Mar ie", "so Marie", False),
        ("A", "so A", True),
        ("so a", "so A", False),
        ("so 12", "so,12", True),
        ("so 12", "so 2", False),
        ("so ü", "so ö", False),
    ],
)
def test_which_spellings_are_one_word(speller, first, second, is_same):
    tokenizer, model = speller
    texts = [tokenizer(text, return_tensors="pt").input_ids for text in (first, second)]
    ours, theirs = (memory_of(model, ids).words[0, -1] for ids in texts)
    assert (ours == theirs) == is_same


def test_a_word_in_pieces_can_be_copied_whole(speller):
    tokenizer, model = speller
    pieces, (whole,) = (tokenizer(text).input_ids for text in ("marie", " Marie"))
    own, spelt = memory_of(model, torch.tensor([pieces])).codes[0, -1].chunk(2)
    wanted = memory_of(model, torch.tensor([[whole]])).codes[0, -1].chunk(2)[0]
    assert len(pieces) > 1 and spelt @ wanted > max(0.3, own @ wanted)


def test_a_token_past_the_table_is_a_word_of_its_own(speller):
    tokenizer, model = speller
    words = memory_of(model, torch.tensor([[0, 1, 0, -1]]) + len(tokenizer)).words[0]
    assert words[0] == words[2] and len(words.unique()) == 3


def test_spellings_and_the_probe_are_saved_in_both_forms(tmp_path):
    tokenizer = small_tokenizer()
    size = {"vocab_size": len(tokenizer)}
    model = randomised(tiny_lm(**size), tokenizer=tokenizer, label_count=3)
    model.save_pretrained(tmp_path / "model")
    to_adapter(model).save_pretrained(tmp_path / "adapter")
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path / "model"),
        PeftModel.from_pretrained(tiny_lm(**size), tmp_path / "adapter"),
    ):
        stored = loaded.prisme_parts().editor.state_dict()
        torch.testing.assert_close(stored, model.editor.state_dict(), atol=0, rtol=0)


def test_the_probe_votes_for_what_follows_in_its_labels():
    probe = LabelProbe(1, 3)
    probe.steps[:, 0] = torch.tensor([[9, 0], [9, 0], [9, 1]])  # after the cue, token 9
    probe.steps[:2, 1] = torch.tensor([[4, 2], [4, 3]])  # the first two labels part after token 4
    scores = torch.tensor([[0.25, 0.35, 0.4]]).log().expand(3, -1)
    after_cue, after_first, elsewhere = probe(scores, torch.tensor([9, 4, 7]), 4)
    assert after_cue.argmax() == 0 and after_first.argmax() == 3 and not elsewhere.any()
