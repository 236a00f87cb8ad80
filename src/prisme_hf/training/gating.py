"""After stage B: the gate catches up, if the weights that were kept predate its learning.

An easy task has its best check early. The gate is one linear layer, so it can be fitted outright.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model import PrismeForCausalLM
from ..model.format_2 import Format2Editor
from ..model.gate import OPEN_ABOVE, SHUT_BELOW
from ..model.reader import LadderMemory
from ..model.workspace import norm
from .forcing import batch_tokens, memorise
from .states import StateStore

_SAMPLE_TOKENS = 8192  # of each kind of text
_TOLERATED = 0.01  # the share of tokens that may be on the wrong side
_RIDGE = 1e-4
_ITERATIONS = 100


def finish_gate(model: PrismeForCausalLM, examples: StateStore, ordinary: StateStore) -> None:
    """Leave it open on the answers of `examples`, and shut on their prompts and on `ordinary`."""
    assert isinstance(model.editor, Format2Editor)
    gate = model.editor.relevance
    answers, prompts = _contexts(model, examples)
    text, _ = _contexts(model, ordinary)
    shut_before = _share(gate(answers) < OPEN_ABOVE)
    if max(shut_before, _share(gate(text) > SHUT_BELOW)) <= _TOLERATED:
        return
    fitted = _fitted(gate, answers, [text, prompts])
    # Where answers are themselves ordinary text, the task comes first.
    if _share(fitted(answers) < OPEN_ABOVE) <= max(shut_before, _TOLERATED):
        gate.load_state_dict(fitted.state_dict())


def _share(flags: Tensor) -> float:
    return float(flags.float().mean())


def _fitted(start: nn.Linear, open_on: Tensor, shut_on: list[Tensor]) -> nn.Linear:
    """By logistic regression, in which each kind of text counts as much."""
    gate = copy.deepcopy(start)
    optimiser = torch.optim.LBFGS(
        gate.parameters(), max_iter=_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        misses = [OPEN_ABOVE - gate(open_on), *(gate(kind) - SHUT_BELOW for kind in shut_on)]
        total = _RIDGE * gate.weight.square().sum()
        total = total + sum(F.softplus(miss).mean() for miss in misses if len(miss))
        total.backward()
        return total.detach()

    optimiser.step(loss)
    return gate


@torch.no_grad()
def _contexts(model: PrismeForCausalLM, store: StateStore) -> tuple[Tensor, Tensor]:
    """What the gate reads, at the scored tokens of some rows and at the others: [tokens, w]."""
    lm = model.backbone
    scored = []
    others = []
    for group in store.rows.sample(_SAMPLE_TOKENS, batch_tokens(lm)):
        batch = store.rows.batch(group).to(lm.device)
        memory = memorise(lm, model.editor, batch, store[batch])
        assert isinstance(memory, LadderMemory)
        contexts = norm(memory.contexts)
        scored.append(contexts[batch.scored])
        others.append(contexts[batch.mask & ~batch.scored])
    return torch.cat(scored), torch.cat(others)
