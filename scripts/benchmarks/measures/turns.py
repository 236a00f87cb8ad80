"""Taking turns. Work that is compared runs side by side, so that a machine's drift cancels."""

import copy
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prisme_hf.evaluation.latency import synchronised_time
from prisme_hf.model.versions import CACHE

BARE = "the backbone"  # the name of the work to which ratios refer

Seconds = dict[str, NDArray[np.float64]]  # of each turn, by the work's name


def take_turns(works: Mapping[str, Callable[[], Any]], turns: int, warm_ups: int = 1) -> Seconds:
    """Each round has its own order, so that none always follows the same other."""
    seconds = {name: np.zeros(warm_ups + turns) for name in works}
    shuffler = random.Random(0)
    for turn in range(warm_ups + turns):
        for name in shuffler.sample(list(works), len(works)):
            started = synchronised_time()
            works[name]()
            seconds[name][turn] = synchronised_time() - started
    return {name: times[warm_ups:] for name, times in seconds.items()}


class Decoder:
    """Makes the calls that `generate` makes, but is fed a text's own next token."""

    def __init__(self, model: Any, **keywords: Any) -> None:
        self.model = model
        self.keywords = keywords
        self.cache: Any = None
        self.length = 0
        self.actions: list[Tensor] = []

    def read(self, ids: Tensor) -> None:
        self.length += ids.shape[1]
        mask = ids.new_ones(len(ids), self.length)
        inputs = {"input_ids": ids, "attention_mask": mask, CACHE: self.cache}
        output = self.model(**inputs, use_cache=True, logits_to_keep=1, **self.keywords)
        self.cache = output[CACHE]
        if "actions_taken" in output:
            self.actions.append(output.actions_taken)

    def fork(self) -> "Decoder":
        """It goes on from here with a cache of its own, and adds to the same `actions`."""
        other = copy.copy(self)
        other.cache = copy.deepcopy(self.cache)
        return other


@torch.no_grad()
def token_by_token(decoders: Mapping[str, Decoder], continuations: Tensor) -> Seconds:
    """Each continuation, [rows, tokens], goes on from the decoders' prompt. A token is a turn.

    The first token after the cache is copied is not timed.
    """

    def stepping(decoder: Decoder, ids: Tensor) -> Callable[[], None]:
        tokens = iter(ids.split(1, dim=1))
        return lambda: decoder.read(next(tokens))

    rounds = []
    for ids in continuations:
        works = {name: stepping(decoder.fork(), ids) for name, decoder in decoders.items()}
        rounds.append(take_turns(works, ids.shape[1] - 1))
    return joined(rounds)


def joined(rounds: list[Seconds]) -> Seconds:
    return {name: np.concatenate([each[name] for each in rounds]) for name in rounds[0]}
