"""A sampled softmax, since a frozen LM head would otherwise cost more than the whole editor.

A batch scores the tokens that its rows hold, the commonest answer tokens, and a part of the others
that stands in for all of them. In training that part changes with every step. Reported scores
always use the whole vocabulary.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.rows import Indices, TokenRows
from ..model.backbone import head_weight_of, logits_of
from ..model.private import with_submodule
from ..ranks import in_lockstep

_COMMON_TOKENS = 1024
_COUNTED_ROWS = 20_000
_SIZE_STEP = 256  # a CPU compiles a 16-bit product anew for each shape


class SampledHead(NamedTuple):
    """The LM head, for some of the vocabulary."""

    lm: PreTrainedModel  # whose head has only the rows of `ids`
    ids: Tensor  # sorted; the last may be repeated, at no weight
    log_weights: Tensor  # of how many tokens each stands for

    def logits(self, states: Tensor) -> Tensor:
        """Their softmax estimates that over the whole vocabulary."""
        return logits_of(self.lm, states).float() + self.log_weights

    def places(self, tokens: Tensor) -> Tensor:
        """Of these tokens among `ids`."""
        return torch.searchsorted(self.ids, tokens.to(self.ids.device))


class HeadSampler:
    def __init__(self, lm: PreTrainedModel, rows: TokenRows, others: int) -> None:
        """`others` is about how many of the remaining tokens a batch scores; 0 means all."""
        self.lm = lm
        self.vocabulary = np.arange(len(head_weight_of(lm)))
        self.parts = len(self.vocabulary) // others if others else 0
        ids, counts = np.unique(answer_tokens(rows), return_counts=True)
        self.common = ids[np.argsort(-counts, kind="stable")[:_COMMON_TOKENS]].astype(int)
        self.applies = self.parts >= 4 and has_plain_head(lm)

    def __call__(self, *sources: TokenRows, step: int = 0) -> SampledHead | None:
        """For a batch whose rows, on all ranks, are these. None means the whole vocabulary."""
        if not self.applies:
            return None
        is_sure = np.zeros(len(self.vocabulary), bool)
        is_sure[self.common] = True
        for rows in sources:
            is_sure[np.concatenate([rows.row(row) for row in range(len(rows))])] = True
        is_listed = is_sure | (self.vocabulary % self.parts == step % self.parts)
        listed = np.flatnonzero(is_listed)
        filling = (0, -len(listed) % _SIZE_STEP)
        weights = np.pad(~is_sure[listed] * math.log(self.parts), filling, constant_values=-np.inf)
        device = head_weight_of(self.lm).device
        ids = torch.from_numpy(np.pad(listed, filling, "edge")).to(device)
        log_weights = torch.from_numpy(weights).float().to(device)
        return SampledHead(with_head_for(self.lm, ids), ids, log_weights)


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
        setattr(short, name, nn.Parameter(weight.index_select(0, ids), requires_grad=False))
    return with_submodule(lm, str(_head_name(lm)), short)


def has_plain_head(lm: PreTrainedModel) -> bool:
    """Whether its rows can be picked."""
    return _head_name(lm) is not None and not in_lockstep()


def _head_name(lm: PreTrainedModel) -> str | None:
    head = lm.get_output_embeddings()
    is_plain = type(head) is nn.Linear and not head.weight.is_meta
    return next((name for name, child in lm.named_children() if child is head and is_plain), None)
