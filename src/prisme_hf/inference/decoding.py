"""One answer as it grows: what was asked for, and how each of its tokens is chosen."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.thinking import Editor
from ..tasks.answers import AllowedTokens
from .evidence import SplitPrompt
from .occlusion import Choice
from .texts import Thinking

Scaling = tuple[float, float]  # the slope and the intercept that calibrate a probability's logit
IDENTITY: Scaling = (1.0, 0.0)
_MOST_CHOICES = 8  # an answer's first, on which the prompt's sentences are weighed
_LEAST_DOUBT = 1e-7  # float32 cannot tell a probability that is closer to 1


def logit(logprob: float) -> float:
    return logprob - math.log(max(_LEAST_DOUBT, -math.expm1(logprob)))


@dataclass(frozen=True)
class Sampling:
    """As in OpenAI's API. Each answer has its own `draws`, so its neighbours cannot change it."""

    temperature: float = 0
    top_p: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    draws: random.Random = field(default_factory=random.Random)

    def adjusted(self, logits: Tensor, earlier: Sequence[int]) -> Tensor:
        shifts = dict(self.logit_bias)
        for token, count in Counter(earlier).items():
            penalty = count * self.frequency_penalty + self.presence_penalty
            shifts[token] = shifts.get(token, 0) - penalty
        ids = torch.tensor(list(shifts), dtype=torch.long)
        return logits.index_add(0, ids, logits.new_tensor(list(shifts.values())))

    def pick(self, logits: Tensor) -> int:
        if not self.temperature:
            return int(logits.argmax())
        # The largest is made 0 first, so that no temperature is small enough to overflow.
        chances = ((logits - logits.max()).double() / self.temperature).softmax(0)
        order = torch.arange(len(chances))
        if self.top_p < 1:
            chances, order = chances.sort(descending=True, stable=True)
            chances = chances[: 1 + int((chances.cumsum(0) < self.top_p).sum())]
        totals = chances.cumsum(0)
        draw = self.draws.random() * totals[-1]
        return int(order[torch.searchsorted(totals[:-1], draw, right=True)])


class Token(NamedTuple):
    id: int
    actions: int
    logprob: float = math.nan  # the model's own, before any sampling; measured only if needed
    likeliest: Sequence[tuple[int, float]] = ()  # tokens and their logprobs, from the best down


def measured(logits: Tensor, ids: Sequence[int], place: int, actions: int, top: int) -> Token:
    """The token at `place` among `ids`, which have these logits, and the `top` likeliest."""
    logprobs = logits.float().log_softmax(0)
    values, places = logprobs.topk(min(top, len(ids)))
    likeliest = [(ids[at], v) for at, v in zip(places.tolist(), values.tolist(), strict=True)]
    return Token(ids[place], actions, float(logprobs[place]), likeliest)


@dataclass(eq=False)
class Generation:
    prompt_ids: list[int]
    thinking: Thinking
    limit: int  # on its tokens
    stops: Collection[int]
    labels: AllowedTokens | None = None  # the only answers that it may give: labels, or spans
    gate: Editor | None = None  # `labels` are dropped if this editor is shut at the prompt's end
    sampling: Sampling | None = None  # greedy without it
    top_logprobs: int | None = None  # with any number, even 0, its tokens are measured
    measures_prompt: bool = False
    cache_key: str = ""  # prompts share their openings only under the same key
    scaling: Scaling | None = None  # with one, even an open answer has a probability
    split_prompt: SplitPrompt | None = None  # the prompt's sentences, if they are to be weighed

    tokens: list[Token] = field(default_factory=list)  # the stop token included, if one came
    prompt_tokens: list[Token] = field(default_factory=list)  # if measured: all but the first
    cached_tokens: int = 0  # of the prompt, which were not read again
    is_cancelled: bool = False
    choices: list[Choice] = field(
        default_factory=list
    )  # with a `split_prompt`: those to weigh it on
    weights: list[float] | None = None  # of its statements, once the answer is finished

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def has_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1].id in self.stops

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.limit or self.is_cancelled

    @property
    def written(self) -> list[Token]:
        """Its tokens before the stop token."""
        return self.tokens[: len(self.tokens) - self.has_stopped]

    @property
    def probability(self) -> float | None:
        """That it is right, or else the model's own among the labels. None if it is unfinished."""
        if not (self.has_stopped and (self.labels or self.scaling)):
            return None
        logprob = sum(token.logprob for token in self.tokens)
        if not self.scaling:
            return math.exp(logprob)
        slope, intercept = self.scaling
        return math.exp(-np.logaddexp(0, -slope * logit(logprob) - intercept))

    def note_choice(self, hidden: Tensor) -> None:
        """Of the newest token, which was chosen from the state `hidden`, unless it had no rival."""
        *earlier, token = self.ids
        allowed = self.labels[tuple(earlier)] if self.labels else None
        has_rivals = allowed is None or len(allowed) > 1
        if has_rivals and self.tokens[-1].actions and len(self.choices) < _MOST_CHOICES:
            position = len(self.prompt_ids) + len(earlier) - 1
            self.choices.append(Choice(position, hidden.clone(), token, allowed))

    def add_token(self, logits: Tensor, best: int, actions: int) -> None:
        """`best` is the argmax of `logits`, which a batch finds for all its rows at once."""
        if not (self.labels or self.sampling) and self.top_logprobs is None:
            logprob = (
                float(logits[best] - logits.float().logsumexp(0)) if self.scaling else math.nan
            )
            self.tokens.append(Token(best, actions, logprob))
            return
        logits = logits.float().cpu()
        scores = self.sampling.adjusted(logits, self.ids) if self.sampling else logits
        ids: Sequence[int] = range(len(logits))
        if self.labels:
            ids = self.labels[tuple(self.ids)]
            logits = logits[ids]
            scores = scores[ids]
        place = self.sampling.pick(scores) if self.sampling else int(scores.argmax())
        self.tokens.append(measured(logits, ids, place, actions, self.top_logprobs or 0))
