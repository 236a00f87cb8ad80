"""After stage B: the gate, which is one linear layer and so can be fitted outright."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.gate import OPEN_ABOVE, SHUT_BELOW
from .forcing import batch_tokens
from .states import StateStore

_SAMPLE_TOKENS = 2048  # of each kind of text
_READ_TOKENS = 16_384  # at most, to find them
_TOLERATED = 0.002  # the share of unseen answer tokens that may find the gate less than open
_RIDGE = 6.5e-7  # for each input, so that few inputs are held back no more than many
_ITERATIONS = 40


@torch.no_grad()
def fit_gate(
    model: PrismeForCausalLM, examples: StateStore, unseen: StateStore, others: Sequence[StateStore]
) -> None:
    """Open on the answers of `examples`; shut on their prompts, and on all the text of `others`.

    Where those are hard to tell apart the task comes first, as judged on its `unseen` rows.
    """
    if not hasattr(model.editor, "relevance"):
        return
    answers, prompts = _inputs(model, examples)
    shut_on = [prompts, *(kind for store in others for kind in _inputs(model, store))]
    shut_on = [kind for kind in shut_on if len(kind)]
    weight = answers.new_zeros(answers.shape[1], requires_grad=True)
    bias = answers.new_zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = F.softplus(OPEN_ABOVE - answers @ weight - bias).mean()
        for kind in shut_on:
            total = total + F.softplus(kind @ weight + bias - SHUT_BELOW).mean() / len(shut_on)
        total = total + _RIDGE * len(weight) * weight.square().sum()
        total.backward()
        return total.detach()

    optimiser.step(loss)
    lowest = (_inputs(model, unseen)[0] @ weight + bias).quantile(_TOLERATED, interpolation="lower")
    model.editor.relevance.weight.copy_(weight)
    model.editor.relevance.bias.copy_(bias + (OPEN_ABOVE - lowest).clamp(min=0))


def _inputs(model: PrismeForCausalLM, store: StateStore) -> list[Tensor]:
    """What the gate reads, on the CPU, at some of the scored tokens and at some of the others."""
    lm = model.backbone
    head_rows = lm.get_output_embeddings().weight
    kinds: tuple[list[Tensor], ...] = ([], [])
    for group in store.rows.sample(_READ_TOKENS, batch_tokens(lm)):
        batch = store.rows.batch(group).to(lm.device)
        inputs = model.editor.gate_inputs(head_rows, batch.input_ids, store[batch], batch.mask)
        for kind, wanted in zip(kinds, (batch.scored, batch.mask & ~batch.scored), strict=True):
            kind.append(inputs[wanted].cpu())
    return [
        (every := torch.cat(kind))[:: 1 + len(every) // _SAMPLE_TOKENS].clone() for kind in kinds
    ]
