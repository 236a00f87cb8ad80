"""After stage B: how far to trust h and each part of the editor, judged on rows that none has seen.

On its own training rows a part that has only memorised them looks as good as one that reasons.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import Indices
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.routers import Router
from ..ranks import map_shared
from .optimiser import minimise
from .states import StateStore
from .teacher_forcing import batch_tokens, scored_workspaces, tokens_at_once

_MOST_TOKENS = 1500
_RIVALS = 16  # each part's likeliest tokens; a sample stands in for the rest
_PRIOR = (0.5, 0.5, 0.4, 0.4)  # of a new editor; it decides where the rows are very few


@torch.no_grad()
def weigh(model: PrismeForCausalLM, store: StateStore) -> list[float]:
    """Set the editor's `trust` to what gives the answers of `store` the lowest loss."""
    before = model.editor.trust.cpu().double()
    prior = torch.tensor(_PRIOR).double() if (before == 1).all() else before
    model.editor.trust.copy_(torch.tensor([1, 1, 0, 0]))  # so that a workspace has the glance alone
    rows = store.rows
    share = min(1, _MOST_TOKENS / rows.answer_lengths.sum())
    groups = rows.sample(int(share * rows.lengths.sum()), batch_tokens(model.backbone))
    pieces = [
        piece for group in map_shared(partial(_votes, model, store), groups) for piece in group
    ]
    votes, offsets = (torch.cat(parts).double() for parts in zip(*pieces, strict=True))
    trust = prior.clone().requires_grad_()

    def loss() -> Tensor:
        surprise = -(votes @ trust + offsets).log_softmax(-1)[:, 0].sum()
        return (surprise + (trust - prior).square().sum()) / len(votes)

    minimise(loss, [trust], iterations=50)
    model.editor.trust.copy_(trust.float())
    return trust.tolist()


def _votes(
    model: PrismeForCausalLM, store: StateStore, group: Indices
) -> list[tuple[Tensor, Tensor]]:
    """Each part's logits for the target and its rivals, [tokens, rivals, 4]; and an offset."""
    lm = model.backbone
    editor = model.editor
    batch = store.rows.batch(group).to(lm.device)
    memory, starts = scored_workspaces(lm, editor, batch, store[batch], tokens_at_once(lm) // 4 + 1)
    head = partial(logits_of, lm)
    bias = head(torch.zeros(1, store.shape[1], device=lm.device))[0].float()
    stride = max(1, len(bias) // (4 * _RIVALS))
    sample = torch.arange(0, len(bias), stride, device=lm.device)
    pieces = []
    for start in starts:
        budget = max(editor.settings.training_budgets)
        *_, last = editor.actions(memory, start, Router(editor, head), budget)
        marked = editor.marked(last.workspace.total, start.next_edges)
        states = [start.hidden, start.hidden + start.prepared, marked]
        if editor.probe:
            states.append(editor.probed(memory, start))
        logits = torch.unflatten(head(torch.cat(states)), 0, (len(states), -1)).transpose(0, 1)
        likeliest = logits.topk(min(_RIVALS, len(bias))).indices.flatten(1)
        targets = batch.targets[start.sequence, start.cache_position, None]
        ids = torch.cat([targets, likeliest, sample.expand(len(start), -1)], 1)
        votes = logits.gather(2, ids[:, None].expand(-1, len(states), -1)).mT - bias[ids, None]
        votes[..., 1] -= votes[..., 0]  # the glance adds to h
        votes = F.pad(votes, (0, len(_PRIOR) - len(states)))
        offsets = bias[ids]
        offsets[:, -len(sample) :] += math.log(stride)
        is_repeat = (ids[:, :, None] == ids[:, None]).tril(-1).any(-1)
        pieces.append((votes.cpu(), offsets.masked_fill(is_repeat, -torch.inf).cpu()))
    return pieces
