"""Borrowed heads: that they attend as the backbone's own do, on any architecture."""

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES, build
from support import some_ids, tiny_lm
from torch.nn import functional as F

from prisme_hf.data.rows import TokenRows
from prisme_hf.model.heads import HEAD_SIZE, HEADS, BorrowedHeads, attention_over_even
from prisme_hf.training.borrowing import Sample, borrow_heads
from prisme_hf.training.teacher_forcing import read_features

LENGTH, QUESTION = 24, 6


@torch.no_grad()
def sample_of(lm, rows, seed):
    """Random prompts, in which any token of the text starts the answer."""
    pairs = [(ids, [1]) for ids in some_ids(rows, LENGTH, seed=seed).tolist()]
    batch = TokenRows.from_pairs(pairs).batch(np.arange(rows))
    features = read_features(lm, batch, taps=4)
    features = F.layer_norm(features, features.shape[-1:])
    asks = batch.mask & (torch.arange(LENGTH) >= LENGTH - QUESTION)
    return Sample(batch, features, torch.full((rows,), LENGTH - 1), asks, ~asks, ~asks)


@pytest.mark.parametrize("head_size", [8, 48])
@pytest.mark.parametrize(("layer", "number"), [(2, 1), (1, 3)])
def test_the_head_that_attends_to_the_answers_is_found_and_predicted(head_size, layer, number):
    """Its attention is taken from a twin that computes attention in another way."""
    shape = {"hidden_size": 4 * head_size, "num_hidden_layers": 4}
    lm, twin = tiny_lm("gpt2", **shape), tiny_lm("gpt2", **shape)
    twin.set_attn_implementation("eager")

    def attended(sample):
        weights = twin(sample.batch.input_ids, output_attentions=True).attentions[layer]
        return weights[:, number, -1, :-QUESTION].argmax(1)

    seen, unseen = sample_of(lm, 200, seed=0), sample_of(lm, 100, seed=1)
    seen = seen._replace(starts_answer=F.one_hot(attended(seen), LENGTH).bool())
    heads = BorrowedHeads(4 * head_size)
    borrow_heads(heads, lm, [seen])

    assert heads.tap == layer - 1  # the states that enter that layer
    queries, keys = (
        heads(unseen.features).unflatten(-1, (2, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    )
    predicted = attention_over_even(queries, keys, unseen.is_text)[:, 0, -1].argmax(1)
    assert (predicted == attended(unseen)).float().mean() > 0.6  # a guess gets 1 in 18


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_backbone_with_pytorchs_attention_lends_heads(architecture):
    lm = build(architecture, **ARCHITECTURES[architecture])
    heads = BorrowedHeads(32)
    borrow_heads(heads, lm, [sample_of(lm, 3, seed=0)])
    assert heads.weight.isfinite().all()
    assert heads.weight.any() == (lm.config._attn_implementation == "sdpa")


def test_prompts_that_are_all_question_lend_none():
    lm = tiny_lm()
    sample = sample_of(lm, 3, seed=0)
    heads = BorrowedHeads(32)
    borrow_heads(heads, lm, [sample._replace(asks=sample.batch.mask, is_text=~sample.batch.mask)])
    assert not heads.weight.any()
