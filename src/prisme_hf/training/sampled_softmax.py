"""A sampled softmax, since a frozen LM head would otherwise cost more than the whole editor.

A step scores the tokens that its rows hold, the commonest answer tokens, and a part of the others
that changes with every step and stands in for all of them. Validation uses the whole vocabulary.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.rows import Indices, TokenRows
from ..model.private import with_submodule
from ..ranks import in_lockstep

_COMMON_TOKENS = 1024
_COUNTED_ROWS = 20_000
_SIZE_STEP = 256  # a CPU compiles a 16-bit product anew for each shape


class Shortlist(NamedTuple):
    ids: Tensor  # sorted; the last may be repeated, at no weight
    log_weights: Tensor  # of how many tokens each stands for


class Shortlister:
    def __init__(self, lm: PreTrainedModel, rows: TokenRows, others: int) -> None:
        """`others` is about how many of the remaining tokens a step scores."""
        self.vocabulary = np.arange(len(lm.get_output_embeddings().weight))
        self.parts = len(self.vocabulary) // others if others else 0
        ids, counts = np.unique(answer_tokens(rows), return_counts=True)
        self.common = ids[np.argsort(-counts, kind="stable")[:_COMMON_TOKENS]].astype(int)
        self.applies = self.parts >= 4 and has_plain_head(lm)

    def __call__(self, step: int, rows: list[TokenRows]) -> Shortlist | None:
        """For a step whose rows, on all ranks, are these. None means the whole vocabulary."""
        if not self.applies:
            return None
        is_sure = np.zeros(len(self.vocabulary), bool)
        is_sure[self.common] = True
        for source in rows:
            is_sure[np.concatenate([source.row(row) for row in range(len(source))])] = True
        is_listed = is_sure | (self.vocabulary % self.parts == step % self.parts)
        ids = np.flatnonzero(is_listed)
        log_weights = ~is_sure[ids] * math.log(self.parts)
        filling = (0, -len(ids) % _SIZE_STEP)
        ids = np.pad(ids, filling, "edge")
        log_weights = np.pad(log_weights, filling, constant_values=-np.inf)
        return Shortlist(torch.from_numpy(ids), torch.from_numpy(log_weights).float())


def counted(rows: TokenRows) -> TokenRows:
    """All the rows, or a sample if they are many."""
    if len(rows) <= _COUNTED_ROWS:
        return rows
    # Not at a stride, which in the suite could meet one family alone.
    return rows[np.random.default_rng(0).permutation(len(rows))[:_COUNTED_ROWS]]


def answer_tokens(rows: TokenRows, back: int = 0) -> Indices:
    """Those of the `counted` rows; or the tokens `back` before those."""
    rows = counted(rows)
    spans = zip(rows.starts + rows.prompt_lengths - back, rows.answer_lengths, strict=True)
    return np.concatenate([rows.ids[start : start + size] for start, size in spans]).astype(int)


def with_head_for(lm: PreTrainedModel, ids: Tensor) -> PreTrainedModel:
    """`lm` with a head for these tokens alone, so that its own scale and soft-cap apply."""
    full = lm.get_output_embeddings()
    ids = ids.to(full.weight.device)
    short = nn.Linear(full.in_features, len(ids), full.bias is not None, device="meta")
    for name, weight in full.named_parameters():
        setattr(short, name, nn.Parameter(weight[ids], requires_grad=False))
    return with_submodule(lm, str(_head_name(lm)), short)


def has_plain_head(lm: PreTrainedModel) -> bool:
    """Whether its rows can be picked."""
    return _head_name(lm) is not None and not in_lockstep()


def _head_name(lm: PreTrainedModel) -> str | None:
    head = lm.get_output_embeddings()
    is_plain = type(head) is nn.Linear and not head.weight.is_meta
    return next((name for name, child in lm.named_children() if child is head and is_plain), None)
