"""How much an answer rests on each sentence: what it loses when the editor does not see that one.

The editor's memory never depends on edits, so a sentence can be cut out of it and the answer
thought through again, with no pass of the backbone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.memory import PADDING, Memory
from ..model.routers import Router

# A text of more sentences is cut into so many blocks, of which the half that matter least are
# dropped, until so few sentences are left. The cost is then linear in the text's length.
_BLOCKS = 32
_TOKENS_AT_ONCE = 2**14  # in the copies of a text's memory


class Choice(NamedTuple):
    """One token of an answer."""

    position: int  # of the token that chose it
    hidden: Tensor  # that token's h: [d]
    token: int
    allowed: list[int] | None  # the tokens among which it was chosen; None means all


def sentence_weights(
    memory: Memory,
    choices: Sequence[Choice],
    sentences: Sequence[range],
    router: Router,
    budget: int,
) -> list[float]:
    """How far the answer's log-odds move without each sentence, in nats.

    `memory` holds one text with no padding, and `sentences` are ranges of its positions.
    """

    def log_odds(is_kept: Tensor) -> Tensor:
        size = max(1, _TOKENS_AT_ONCE // int(is_kept.sum(1).max()))
        parts = is_kept.to(memory.position_ids.device).split(size)
        return torch.cat([_log_odds(memory, choices, part, router, budget) for part in parts]).cpu()

    return _search(sentences, memory.length, log_odds)


def _search(
    sentences: Sequence[range], length: int, log_odds: Callable[[Tensor], Tensor]
) -> list[float]:
    """`log_odds` takes masks of the tokens that are kept, [variants, length]."""
    owners = torch.full((length,), -1)  # the sentence of each token
    for number, sentence in enumerate(sentences):
        owners[sentence.start : sentence.stop] = number
    weights = torch.zeros(len(sentences))
    left = np.arange(len(sentences))
    while len(left):
        blocks = np.array_split(left, min(_BLOCKS, len(left)))
        is_kept = (owners < 0) | torch.isin(owners, torch.from_numpy(left))
        without = [is_kept & ~torch.isin(owners, torch.from_numpy(block)) for block in blocks]
        scores = log_odds(torch.stack([is_kept, *without]))
        changes = scores[0] - scores[1:]
        if len(left) <= _BLOCKS:
            weights[left] = changes
            break
        strongest = changes.abs().topk(_BLOCKS // 2).indices.sort().values
        left = np.concatenate([blocks[number] for number in strongest.tolist()])
    return weights.tolist()


def _log_odds(
    memory: Memory, choices: Sequence[Choice], is_kept: Tensor, router: Router, budget: int
) -> Tensor:
    """Of the whole answer, in each variant of the text: [variants]."""
    counts = is_kept.sum(1, keepdim=True)
    order = (~is_kept).argsort(dim=1, stable=True)[:, : int(counts.max())]
    variants = memory.map(lambda part: part[0][order])
    positions = torch.arange(order.shape[1], device=order.device)
    variants.position_ids.copy_(positions.where(positions < counts, PADDING))

    rows = torch.arange(len(is_kept), device=order.device).repeat_interleave(len(choices))
    at = (is_kept.cumsum(1) - 1)[:, [choice.position for choice in choices]].flatten()
    hidden = torch.stack([choice.hidden for choice in choices]).repeat(len(is_kept), 1)
    edited, _ = router.editor.think(variants, rows, at, hidden, router, budget, is_gated=False)

    against = []  # the log-odds against each token
    for number, choice in enumerate(choices):
        logits = router.head(edited[number :: len(choices)]).float()
        own = logits[:, choice.token].clone()
        logits[:, choice.token] = -torch.inf
        rivals = logits if choice.allowed is None else logits[:, choice.allowed]
        against.append(rivals.logsumexp(1) - own)
    return -torch.stack(against).logsumexp(0)
