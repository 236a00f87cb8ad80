"""Batches as a pure function of (seed, step).

So a resumed run needs no loader state, any number of ranks sees the same global batch, and
systems that share a seed share their data.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data.rows import Batch, Indices, TokenRows
from ..ranks import in_lockstep, world
from .recipe import Recipe

T = TypeVar("T")


@dataclass(frozen=True)
class Material:
    """What there is to learn from."""

    examples: TokenRows
    depths: Indices | None = None  # of the examples, where known
    text: TokenRows | None = None

    @property
    def sources(self) -> list[TokenRows]:
        return [self.examples] if self.text is None else [self.examples, self.text]


@dataclass(frozen=True)
class Lesson:
    """One forward pass. Over a step's lessons on all ranks, weighted losses add up to its loss."""

    source: int  # an index into `Material.sources`
    batch: Batch
    weights: Tensor  # [batch, positions]
    budget: int
    route_seeds: Tensor  # [batch]


@dataclass(frozen=True)
class Step(Generic[T]):
    parts: list[T]  # this rank's; never empty
    examples: int  # this and the rest count all ranks
    tokens: int
    digest: bytes


class Shuffled:
    """An endless run of epochs over some rows, which can be entered anywhere."""

    def __init__(self, rows: Indices, seed: Sequence[int]) -> None:
        self.rows, self.seed, self.epoch, self.order = rows, seed, -1, rows

    def take(self, start: int, count: int) -> Indices:
        taken = []
        while count:
            epoch, at = divmod(start, len(self.rows))
            if epoch != self.epoch:
                self.epoch = epoch
                self.order = np.random.default_rng([*self.seed, epoch]).permutation(self.rows)
            taken.append(self.order[at : at + count])
            start, count = start + len(taken[-1]), count - len(taken[-1])
        return np.concatenate(taken)


class Stream:
    def __init__(
        self, material: Material, recipe: Recipe, budgets: Sequence[int], seed: int
    ) -> None:
        self.material, self.recipe, self.seed = material, recipe, seed
        self.budgets = np.random.default_rng([seed, 0]).choice(budgets, recipe.steps)
        depths = (
            np.ones(len(material.examples), int) if material.depths is None else material.depths
        )
        early = np.arange(recipe.steps) < recipe.curriculum * recipe.steps
        # Each step draws from the pool of examples up to some depth.
        self.limits = np.where(early, self.budgets, depths.max()).clip(depths.min(), depths.max())
        self.pools, self.earlier_draws = {}, np.zeros(recipe.steps, int)
        for limit in np.unique(self.limits).tolist():
            self.pools[limit] = Shuffled(np.flatnonzero(depths <= limit), [seed, 1, limit])
            steps = np.flatnonzero(self.limits == limit)
            self.earlier_draws[steps] = np.arange(len(steps))
        self.text = Shuffled(np.arange(len(material.text or ())), [seed, 2])

    def __getitem__(self, step: int) -> Step[Lesson]:
        recipe, digest = self.recipe, hashlib.sha256()
        start = int(self.earlier_draws[step]) * recipe.batch_size
        drawn = [self.pools[self.limits[step]].take(start, recipe.batch_size)]
        if self.material.text and recipe.text_rows:
            drawn.append(self.text.take(step * recipe.text_rows, recipe.text_rows))
        lessons, tokens = [], 0
        for source, rows in enumerate(drawn):
            chosen = self.material.sources[source][rows]
            digest.update(chosen.digest().encode())
            tokens += int(chosen.lengths.sum()) - len(rows)
            lessons += self._lessons(step, source, rows)
        return Step(lessons, recipe.batch_size, tokens, digest.digest())

    def _lessons(self, step: int, source: int, rows: Indices) -> list[Lesson]:
        everything, recipe, state = self.material.sources[source], self.recipe, world()
        chosen = everything[rows]
        answer_weight = (recipe.text_weight if source else 1) / chosen.answer_lengths.sum()
        prompt_weight = (
            0 if source else recipe.prompt_weight / max(1, (chosen.prompt_lengths - 1).sum())
        )
        seeds = np.random.default_rng([self.seed, 3, step, source]).integers(2**31, size=len(rows))
        lessons: list[Lesson] = []
        for group in chosen.by_length(recipe.micro_tokens * state.num_processes):
            mine = group[state.process_index :: state.num_processes]
            is_spare = not len(mine)  # every rank joins every gradient exchange, if with nothing
            if is_spare and lessons and not in_lockstep():
                continue
            mine = group[:1] if is_spare else mine
            batch = everything.batch(rows[mine])
            weights = torch.where(batch.scored, answer_weight, batch.mask * prompt_weight)
            weights, route_seeds = weights.float() * (not is_spare), torch.from_numpy(seeds[mine])
            lessons.append(Lesson(source, batch, weights, int(self.budgets[step]), route_seeds))
        return lessons
