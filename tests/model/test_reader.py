"""The first half of the editor: features, the ladder's reach, the echo and the gate."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EDITOR, assert_close, randomised, some_ids, tiny_lm

from prisme_hf import PrismeForCausalLM
from prisme_hf.model import ladder, reader
from prisme_hf.model.features import features_of, layers_for
from prisme_hf.model.ladder import ECHO_HEADS, ECHO_SIZE, Echo, Span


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
    """With a reach of 6, so that these texts are several times as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "REACH", 6)
        patch.setattr(ladder, "ECHO_WINDOW", 5)
        patch.setattr(reader, "REACH", 6)
        lm = tiny_lm(seed=seed)
        editor = PrismeForCausalLM.from_backbone(lm, **EDITOR, ladder_layers=2).editor
        tokens = lm.lm_head.weight[torch.randint(4, (2, sum(pieces)))]
        features = torch.randn(2, sum(pieces), editor.taps, 32)
        real = torch.rand(2, sum(pieces)) >= padding
        features[~real] = torch.nan
        memory = None
        for piece in zip(
            *(part.split(pieces, 1) for part in (tokens, features, real)), strict=True
        ):
            memory = editor.memorise(*piece, earlier=memory)
        for row in filter(lambda row: real[row].any(), range(2)):
            alone = editor.memorise(
                *(part[row, real[row]][None] for part in (tokens, features, real))
            )
            assert_close(memory.contexts[row, real[row]], alone.contexts[0])


def test_an_echo_is_what_lay_on_each_side_of_the_same_token():
    codes = torch.eye(4)[[0, 1, 2, 3, 1]][None]  # the last token repeats the second
    mentions = torch.zeros(1, 5, ECHO_HEADS, 2 + ECHO_SIZE)
    mentions[..., 1] = 1  # the role; a forget gate of 0 halves what passes over a token
    mentions[0, :, :, 2:7] = torch.eye(5)[:, None]  # a value says which column it is from
    echoes = Echo(8)(mentions.flatten(2), codes, Span.of(torch.arange(5)[None], 5))
    before, after = echoes[0, 4].view(ECHO_HEADS, -1)[:2, :5] * 2**0.5 / ladder.ECHO_WEIGHT
    assert_close(before, torch.tensor([0.5, 0, 0, 0, 0]))
    assert_close(after, torch.tensor([0, 0, 0.5, 0.25, 0.125]))
    assert not echoes[0, :4].any()


def shut_model():
    model = randomised(tiny_lm())
    model.editor.relevance.weight.data.zero_()
    model.editor.relevance.bias.data.fill_(-2)
    return model


@pytest.mark.parametrize("value_actions", [0, 3])
def test_a_shut_gate_gives_the_backbone_and_the_controller_declines(value_actions):
    model, ids = shut_model(), some_ids(2, 9)
    model.config.update({"value_lambda": -99.0, "value_actions": value_actions})
    assert torch.equal(model(ids, budget=8, router="uniform").logits, model.backbone(ids).logits)
    assert not model(ids, budget=8, router="value").actions_taken.any()
    model.editor.relevance.bias.data.fill_(0)
    assert (model(ids, budget=8, router="value").actions_taken == (value_actions or 8)).all()


def test_any_trainer_opens_a_shut_gate_where_it_has_labels():
    model, ids = shut_model().train(), some_ids(4, 9)
    optimiser = torch.optim.AdamW(model.editor.parameters(), 0.03)
    for _ in range(25):
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval()
    assert model(ids, labels=ids).loss < model(ids, labels=ids, budget=0).loss - 0.5
