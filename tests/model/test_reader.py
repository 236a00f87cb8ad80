"""The first half of the editor: features, the memory, the way out and the gate."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EDITOR, assert_close, randomised, small_tokenizer, some_ids, tiny_lm

from prisme_hf import PrismeForCausalLM
from prisme_hf.model.editor import GATE_WINDOW
from prisme_hf.model.features import features_of, layers_for


def test_taps_are_evenly_spaced_and_end_with_what_the_head_reads():
    lm, ids = tiny_lm(num_hidden_layers=8), some_ids(2, 5)
    every = lm.model(ids, output_hidden_states=True).hidden_states
    decoded = lm.model(ids, output_hidden_states=layers_for(lm, [4, 1]))
    assert torch.equal(features_of(lm, decoded, 4), torch.stack(every[2::2], 2))
    assert torch.equal(features_of(lm, decoded, 1)[:, :, 0], every[-1])


def test_hidden_states_are_returned_only_if_asked_for():
    model, ids = randomised(tiny_lm()), some_ids(1, 5)
    assert model(ids).hidden_states is None and model.base_model(ids).hidden_states is None
    asked = model(ids, output_hidden_states=True)
    assert len(asked.hidden_states) == 3 and all(s is not None for s in asked.hidden_states)
    assert torch.equal(asked.logits, model(ids).logits)


@settings(max_examples=15)
@given(
    pieces=st.lists(st.integers(1, 14), min_size=1, max_size=4),
    padding=st.sampled_from([0, 0.3]),
    seed=st.integers(0, 99),
)
@torch.no_grad()
def test_memory_depends_on_neither_chunks_nor_padding(pieces, padding, seed):
    tokenizer = small_tokenizer()
    lm = tiny_lm(seed=seed, vocab_size=len(tokenizer))
    editor = PrismeForCausalLM.from_backbone(lm, tokenizer=tokenizer, **EDITOR).editor
    encode_tokens = partial(editor.encode_tokens, lm.lm_head.weight)
    ids = torch.randint(len(tokenizer), (2, sum(pieces)))
    features = torch.randn(2, sum(pieces), editor.taps, 32)
    real = torch.rand(2, sum(pieces)) >= padding
    features[~real] = torch.nan
    memory = None
    for piece in zip(*(part.split(pieces, 1) for part in (ids, features, real)), strict=True):
        memory = encode_tokens(*piece, earlier=memory)
    for row in filter(lambda row: real[row].any(), range(2)):
        alone = encode_tokens(*(part[row, real[row]][None] for part in (ids, features, real)))
        for name, part in vars(memory).items():
            assert_close(part[row, real[row]], getattr(alone, name)[0])


def test_an_answer_token_is_raised_alone_and_keeps_its_place():
    lm = tiny_lm()
    head = lm.lm_head.weight.data
    head[2] = head[1] + 0.3 * head[2]  # all but parallel
    reader = PrismeForCausalLM.from_backbone(lm, **EDITOR).editor.reader
    reader.add_answers(head, torch.tensor([2, 1, 1]))
    reader.add_answers(head, torch.tensor([5, 5, 5, 2]))
    assert reader.answer_ids[:4].tolist() == [1, 2, 5, -1]
    raised = reader.answer_directions[:3] @ (head[[1, 2, 5]] - head.mean(0)).T
    torch.testing.assert_close(raised, torch.eye(3), atol=0.15, rtol=0)


@torch.no_grad()
def test_the_gate_is_a_linear_layer_of_its_inputs():
    model, ids = randomised(tiny_lm()), some_ids(1, GATE_WINDOW + 9)
    editor = model.editor
    text = (model.backbone.lm_head.weight, ids, torch.randn(*ids.shape, 4, 32), ids > 0)
    relevance = editor.relevance_of(editor.encode_tokens(*text), *ids.nonzero().unbind(1))
    assert_close(relevance, editor.relevance(editor.gate_inputs(*text)).flatten())


def shut_model():
    model = randomised(tiny_lm())
    model.editor.relevance.weight.data.zero_()
    model.editor.relevance.bias.data.fill_(-2)
    return model


@pytest.mark.parametrize("router", ["uniform", "value"])
def test_a_shut_gate_gives_the_backbone_and_takes_no_action(router):
    model, ids = shut_model(), some_ids(2, 9)
    model.config.update({"value_lambda": -99.0})
    output = model(ids, budget=8, router=router)
    assert torch.equal(output.logits, model.backbone(ids).logits) and not output.actions_taken.any()
    model.editor.relevance.bias.data.fill_(0)
    assert (model(ids, budget=8, router=router).actions_taken == 8).all()


def test_any_trainer_opens_a_shut_gate_where_it_has_labels():
    model, ids = shut_model().train(), some_ids(4, 9)
    optimiser = torch.optim.AdamW(model.editor.parameters(), 0.03)
    for _ in range(25):
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval()
    assert model(ids, labels=ids).loss < model(ids, labels=ids, budget=0).loss - 0.5
