"""Finding the backbone's heads that attend to answers, and fitting `BorrowedHeads` to them.

It watches the backbone's calls of PyTorch's attention, so it has no code for any architecture. A
backbone that computes attention in another way lends no heads.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..cpu_attention import AttendingWith, quick_pass
from ..data.rows import TokenBatch
from ..model.heads import HEAD_SIZE, HEADS, BorrowedHeads, attention_over_even
from ..model.reader import ridged
from .teacher_forcing import final_states

_RIDGE = 0.1
_OUTSIDE_THE_QUESTION = 0.1  # the weight of a token's query; questions alone would be too few


class Sample(NamedTuple):
    """A batch of prompts. The masks are [prompts, positions]."""

    batch: TokenBatch
    features: Tensor  # standardised: [prompts, positions, taps, d]
    last: Tensor  # [prompts]: the position of each one's last token
    asks: Tensor
    is_text: Tensor
    starts_answer: Tensor


class Head(NamedTuple):
    layer: int  # among those that have attention
    number: int


@torch.no_grad()
def borrow_heads(heads: BorrowedHeads, lm: PreTrainedModel, samples: Sequence[Sample]) -> None:
    scores = sum((_head_scores(lm, sample) for sample in samples), Counter[Head]())
    chosen = [head for head, _ in scores.most_common(HEADS)]
    if not chosen:
        return
    taps = samples[0].features.shape[2]
    layers = 1 + max(scores).layer
    tap = max(0, round(taps * chosen[0].layer / layers) - 1)  # the nearest to the best head

    states = torch.cat([s.features[:, :, tap][s.asks | s.is_text].float().cpu() for s in samples])
    states = F.pad(states, (0, 1), value=1)  # for the bias
    asks = torch.cat([s.asks[s.asks | s.is_text].cpu() for s in samples])
    to_query = _ridge(states, torch.where(asks, 1, _OUTSIDE_THE_QUESTION))
    to_key = _ridge(states, (~asks).float())

    of_questions, of_texts = states[asks], states[~asks]
    maps = torch.zeros(2, HEADS, HEAD_SIZE, states.shape[1])
    watched = [_queries_and_keys(lm, sample, chosen) for sample in samples]
    for place, head in enumerate(chosen):
        queries, keys = torch.cat([each[head] for each in watched], 1)
        query_map, key_map = to_query(queries), to_key(keys)
        axes = _main_axes(of_questions @ query_map, of_texts @ key_map)
        maps[:, place, : axes.shape[-1]] = (torch.stack([query_map, key_map]) @ axes).mT
    heads.tap.fill_(tap)
    heads.weight.copy_(maps.flatten(0, 2)[:, :-1])
    heads.bias.copy_(maps.flatten(0, 2)[:, -1])


def _head_scores(lm: PreTrainedModel, sample: Sample) -> Counter[Head]:
    """How strongly each head attends from the prompts' last tokens to their answers' first."""
    scores: Any = Counter()
    wanted = (sample.starts_answer & sample.is_text).float()
    wanted = wanted / wanted.sum(1, keepdim=True).clamp(min=1)

    def score(layer: int, queries: Tensor, keys: Tensor) -> None:
        last = queries[torch.arange(len(queries)), :, sample.last, None]
        weights = attention_over_even(last, keys, sample.is_text)[:, :, 0]
        sums = (weights * wanted[:, None]).sum(-1).log1p().sum(0).tolist()
        scores.update({Head(layer, number): each for number, each in enumerate(sums)})

    _watch(lm, sample.batch, score)
    return scores


def _queries_and_keys(
    lm: PreTrainedModel, sample: Sample, heads: Sequence[Head]
) -> dict[Head, Tensor]:
    """Of the tokens of the questions and the texts: [2, tokens, the head's size]."""
    found = {}

    def keep(layer: int, queries: Tensor, keys: Tensor) -> None:
        for head in (head for head in heads if head.layer == layer):
            both = torch.stack([queries[:, head.number], keys[:, head.number]])
            found[head] = both[:, sample.asks | sample.is_text].float().cpu()

    _watch(lm, sample.batch, keep)
    return found


def _ridge(inputs: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    """A function from targets, [tokens, n], to the map that predicts them, [inputs, n]."""
    weighted = (inputs * weights[:, None]).T
    factor = torch.linalg.cholesky(ridged(weighted @ inputs, _RIDGE))
    return lambda targets: torch.cholesky_solve(weighted @ targets, factor)


def _main_axes(queries: Tensor, keys: Tensor) -> Tensor:
    """Projections of both that best keep their products: [2, the head's size, at most 32]."""
    root = torch.linalg.cholesky(ridged(keys.T.cov(correction=0), 1e-3))
    axes = torch.linalg.svd(queries @ root, full_matrices=False).Vh[:HEAD_SIZE].T
    return torch.stack([root @ axes, torch.linalg.solve(root.T, axes)])


def _watch(
    lm: PreTrainedModel, batch: TokenBatch, see: Callable[[int, Tensor, Tensor], None]
) -> None:
    """Hand `see` each layer's scaled queries and its keys, both [batch, heads, positions, size]."""
    layers = 0

    def attend(query: Tensor, key: Tensor, *others: Any, **options: Any) -> Tensor:
        nonlocal layers
        if query.shape[::2] == key.shape[::2] == batch.mask.shape:
            queries = query * (options.get("scale") or query.shape[-1] ** -0.5)
            keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)  # heads may share keys
            see(layers, queries.to(batch.mask.device), keys.to(batch.mask.device))
            layers += 1
        return F.scaled_dot_product_attention(query, key, *others, **options)

    with quick_pass(lm, batch.input_ids), AttendingWith(attend):
        final_states(lm, batch)
