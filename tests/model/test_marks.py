"""Links, how far an action carries, the window, spellings, and the probe's votes."""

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
from prisme_hf.model.probe import LabelProbe

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture(scope="module")
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    return randomised(tiny_lm(), window=24)


def memory_of(model, ids):
    features = torch.randn(*ids.shape, 4, 32, generator=torch.Generator().manual_seed(0))
    return model.editor.memorise(model.backbone.lm_head.weight, ids, features, ids >= 0)


def last_links(model, memory):
    column = torch.tensor([memory.length - 1])
    return model.editor.marks.links(memory, column * 0, column, memory.length)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=12))
def test_links_are_what_the_equations_say(model, tokens):
    memory = memory_of(model, torch.tensor([tokens]))
    links = last_links(model, memory)
    near, mentions = (part[0].flip(1, 2) for part in (links.near, links.mentions))  # in text order
    gates = memory.terms[0, :, -4:].exp()
    for to, token in enumerate(tokens):
        others = [at for at, other in enumerate(tokens) if other == token and at != to]
        wanted = torch.zeros(4, len(tokens))
        wanted[0, [at for at in others if at < to][-1:]] = 1
        wanted[1, [at for at in others if at > to][:1]] = 1
        wanted[2:, others] = 1 / max(1, len(others))
        assert_close(mentions[:, to], wanted)
        for start in range(len(tokens)):
            between = gates[min(to, start) + 1 : max(to, start)].prod(0)
            assert_close(
                near[:, to, start], between * torch.tensor([start > to] * 2 + [start < to] * 2)
            )


def test_one_action_is_one_hop(model):
    """Statements of two words, which a hard gate keeps apart: 1 2 | 2 3 | 3 4 | 4 5."""
    memory = memory_of(model, torch.tensor([[1, 2, 11, 2, 3, 12, 3, 4, 13, 4, 5]]))
    memory.terms[0, :, -4:] = torch.where(memory.ids[0, :, None] > 10, -99.0, 0)
    memory.terms[0, 2::3, 8:16] = 0  # the bars say nothing
    links = last_links(model, memory)
    marks = [links.first, links.first.clone()]
    marks[1][0, -1] += torch.randn(8)  # the first word
    reached = []
    for _ in range(4):
        marks = [model.editor.marks(m, links, torch.zeros(1, 16), torch.zeros(1, 8)) for m in marks]
        differs = (marks[0] - marks[1])[0].flip(0).abs().amax(-1) > 1e-7
        reached.append(int(memory.ids[0, differs & (memory.ids[0] < 10)].max()))
    assert reached == [2, 3, 4, 5]


def test_marks_cover_the_window_and_no_more(model):
    editor = model.editor
    memory = memory_of(model, some_ids(1, 40))

    def total(changed_column):
        terms = memory.terms.clone()
        terms[0, changed_column, :8] *= -1
        own = replace(memory, terms=terms)
        start = editor.begin(own, torch.tensor([0]), torch.tensor([39]), torch.zeros(1, 32))
        *_, last = editor.actions(own, start, Router(editor, None), 2)
        assert last.workspace.marks.shape[1] == 24
        return last.workspace.total

    assert torch.equal(total(0), total(15)) and not torch.equal(total(0), total(16))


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
