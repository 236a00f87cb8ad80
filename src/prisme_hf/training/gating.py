"""After stage B: the gate, which is one linear layer and so can be fitted outright."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.thinking import OPEN_ABOVE, SHUT_BELOW
from .optimiser import minimise
from .states import StateStore
from .teacher_forcing import batch_tokens

_SAMPLE_TOKENS = 2048  # of each kind of text
_READ_TOKENS = 16_384  # at most, to find them
_TOLERATED = 0.002  # the share of unseen answer tokens that may find the gate less than open
_RIDGE = 4e-6  # for each input, so that few inputs are held back no more than many
_VARIANTS_SHARE = 0.3  # of the loss for being shut
# Nothing is generated in a prompt, and its tokens can look just like those that an answer copies.
_PROMPT_SHARE = 0.04  # of the loss for being open
_ITERATIONS = 40


@torch.no_grad()
def fit_gate(
    model: PrismeForCausalLM,
    examples: StateStore,
    unseen: StateStore,
    others: Sequence[StateStore],
    variants: Sequence[StateStore] = (),
) -> None:
    """Open on the answers of `examples` and their `variants`; shut on prompts, and on `others`.

    Where those are hard to tell apart the task comes first, as judged on its `unseen` rows.
    """
    if not hasattr(model.editor, "relevance"):
        return
    answers, prompts = _inputs(model, examples)
    other_answers, other_prompts = zip(*(_inputs(model, store) for store in others), strict=True)
    open_on = _sharing(1 - _VARIANTS_SHARE if variants else 1, [answers])
    open_on += _sharing(_VARIANTS_SHARE, [_inputs(model, store)[0] for store in variants])
    shut_on = _sharing(1 - _PROMPT_SHARE, other_answers)
    shut_on += _sharing(_PROMPT_SHARE, [prompts, *other_prompts])

    # In units of its own spread, a mean over many tokens weighs as much as one token's features.
    # The gate then goes by the whole request, and holds steady through an answer.
    scale = (_pooled_variance([kind for _, kind in open_on + shut_on]) + 1e-3).rsqrt()
    weight = answers.new_zeros(answers.shape[1], requires_grad=True)
    bias = answers.new_zeros((), requires_grad=True)

    def relevance(inputs: Tensor) -> Tensor:
        return inputs @ (weight * scale) + bias

    def loss() -> Tensor:
        total = _RIDGE * len(weight) * weight.square().sum()
        for share, kind in open_on:
            total = total + share * F.softplus(OPEN_ABOVE - relevance(kind)).mean()
        for share, kind in shut_on:
            total = total + share * F.softplus(relevance(kind) - SHUT_BELOW).mean()
        return total

    minimise(loss, [weight, bias], _ITERATIONS)
    lowest = relevance(_inputs(model, unseen)[0]).quantile(_TOLERATED, interpolation="lower")
    model.editor.relevance.weight.copy_(weight * scale)
    model.editor.relevance.bias.copy_(bias + (OPEN_ABOVE - lowest).clamp(min=0))


def _sharing(total: float, kinds: Sequence[Tensor]) -> list[tuple[float, Tensor]]:
    """Each kind of token that is there, with an equal share of `total`."""
    present = [kind for kind in kinds if len(kind)]
    return [(total / len(present), kind) for kind in present]


def _pooled_variance(kinds: Sequence[Tensor]) -> Tensor:
    """That of `torch.cat(kinds)`, which would double the memory."""
    count = sum(map(len, kinds))
    mean = torch.stack([kind.sum(0) for kind in kinds]).sum(0) / count
    return torch.stack([(kind - mean).square_().sum(0) for kind in kinds]).sum(0) / count


def _inputs(model: PrismeForCausalLM, store: StateStore) -> list[Tensor]:
    """What the gate reads, on the CPU, at some of the scored tokens and at some of the others."""
    lm = model.backbone
    head_weight = head_weight_of(lm)
    kinds: tuple[list[Tensor], ...] = ([], [])
    batches = list(map(store.rows.batch, store.rows.sample(_READ_TOKENS, batch_tokens(lm))))
    scored = sum(int(batch.scored.sum()) for batch in batches)
    counts = (scored, sum(int(batch.mask.sum()) for batch in batches) - scored)
    for batch in (batch.to(lm.device) for batch in batches):
        inputs = model.editor.gate_inputs(head_weight, batch.input_ids, store[batch], batch.mask)
        masks = (batch.scored, batch.mask & ~batch.scored)
        for kind, wanted, count in zip(kinds, masks, counts, strict=True):
            places = wanted.nonzero()[:: 1 + count // _SAMPLE_TOKENS]
            kind.append(inputs[places.unbind(1)].cpu())
    return [torch.cat(kind) for kind in kinds]
