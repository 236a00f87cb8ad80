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

from ..data.rows import Indices, TokenBatch, TokenRows
from ..ranks import in_lockstep, world
from .recipe import Recipe

SHORTEST_SHARE = 0.25  # of the examples; with `short_first`, training starts on these alone

T = TypeVar("T")


@dataclass(frozen=True)
class TrainingRows:
    """Examples to learn from, and perhaps windows of a corpus."""

    examples: TokenRows
    depths: Indices | None = None  # of the examples, where known
    text: TokenRows | None = None

    @property
    def sources(self) -> list[TokenRows]:
        return [self.examples] if self.text is None else [self.examples, self.text]


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass. Over a step's parts on all ranks, weighted losses add up to its loss."""

    source: int  # an index into `TrainingRows.sources`
    batch: TokenBatch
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
        self.rows = rows
        self.seed = seed
        self.epoch = -1
        self.order = rows

    def take(self, start: int, count: int) -> Indices:
        taken = []
        while count:
            epoch, at = divmod(start, len(self.rows))
            if epoch != self.epoch:
                self.epoch = epoch
                self.order = np.random.default_rng([*self.seed, epoch]).permutation(self.rows)
            taken.append(self.order[at : at + count])
            start += len(taken[-1])
            count -= len(taken[-1])
        return np.concatenate(taken)


class Stream:
    """`most_actions` bounds a pass's tokens times its budget, where memory grows with both."""

    def __init__(
        self,
        data: TrainingRows,
        recipe: Recipe,
        budgets: Sequence[int],
        seed: int,
        most_actions: int | None = None,
    ) -> None:
        self.most_actions = most_actions
        self.data = data
        self.recipe = recipe
        self.seed = seed
        self.budgets = np.random.default_rng([seed, 0]).choice(budgets, recipe.steps)
        # Each step draws from the pool of examples up to some depth.
        depths, self.limits = self._curriculum()
        self.pools = {}
        self.earlier_draws = np.zeros(recipe.steps, int)  # from the same pool as each step's
        for limit in np.unique(self.limits).tolist():
            self.pools[limit] = Shuffled(np.flatnonzero(depths <= limit), [seed, 1, limit])
            steps = np.flatnonzero(self.limits == limit)
            self.earlier_draws[steps] = np.arange(len(steps))
        self.text = Shuffled(np.arange(len(data.text or ())), [seed, 2])

    def __getitem__(self, step: int) -> Step[MicroBatch]:
        digest = hashlib.sha256()
        parts = []
        tokens = 0
        for source, rows in enumerate(self._drawn(step)):
            chosen = self.data.sources[source][rows]
            digest.update(chosen.digest().encode())
            tokens += int(chosen.lengths.sum()) - len(rows)
            parts += self._parts(step, source, rows)
        return Step(parts, self.recipe.batch_size, tokens, digest.digest())

    def rows_of(self, step: int) -> list[TokenRows]:
        """All ranks' rows, from each source that the step draws on."""
        return [self.data.sources[source][rows] for source, rows in enumerate(self._drawn(step))]

    def _curriculum(self) -> tuple[Indices, Indices]:
        """Each example's depth, and each step's limit. Length stands in for an unknown depth."""
        recipe = self.recipe
        steps = np.arange(recipe.steps)
        lengths = self.data.examples.lengths
        if recipe.short_first:
            depths = np.searchsorted(np.quantile(lengths, [SHORTEST_SHARE, 0.5, 0.75]), lengths)
            limits = (3 * steps / (recipe.short_first * recipe.steps)).astype(int)
        else:
            depths = np.ones_like(lengths) if self.data.depths is None else self.data.depths
            limits = np.where(steps < recipe.curriculum * recipe.steps, self.budgets, depths.max())
        return depths, limits.clip(depths.min(), depths.max())

    def _drawn(self, step: int) -> list[Indices]:
        size = self.recipe.text_rows
        text = [self.text.take(step * size, size)] if self.data.text and size else []
        return [self._examples(step), *text]

    def _examples(self, step: int) -> Indices:
        size = self.recipe.batch_size
        batches = self.recipe.length_pool
        lap, turn = divmod(int(self.earlier_draws[step]), batches)
        rows = self.pools[self.limits[step]].take(lap * batches * size, batches * size)
        if batches == 1:
            return rows
        by_length = rows[self.data.examples.lengths[rows].argsort(kind="stable")]
        order = np.random.default_rng([self.seed, 5, lap]).permutation(batches)
        return by_length.reshape(batches, size)[order[turn]]

    def _parts(self, step: int, source: int, rows: Indices) -> list[MicroBatch]:
        everything = self.data.sources[source]
        recipe = self.recipe
        state = world()
        chosen = everything[rows]
        answer_weight = (recipe.text_weight if source else 1) / chosen.answer_lengths.sum()
        prompt_weight = (
            0 if source else recipe.prompt_weight / max(1, (chosen.prompt_lengths - 1).sum())
        )
        seeds = np.random.default_rng([self.seed, 3, step, source]).integers(2**31, size=len(rows))
        parts: list[MicroBatch] = []
        budget = int(self.budgets[step])
        tokens = recipe.micro_tokens
        tokens = min(tokens, self.most_actions // budget) if self.most_actions else tokens
        for group in chosen.by_length(tokens, state.num_processes):
            mine = group[state.process_index :: state.num_processes]
            # A rank with no rows must still join the gradient exchange, so it runs one at weight 0.
            is_spare = not len(mine)
            if is_spare and parts and not in_lockstep():
                continue
            mine = group[:1] if is_spare else mine
            batch = everything.batch(rows[mine])
            weights = torch.where(batch.scored, answer_weight, batch.mask * prompt_weight)
            weights = weights.float() * (not is_spare)
            route_seeds = torch.from_numpy(seeds[mine])
            parts.append(MicroBatch(source, batch, weights, budget, route_seeds))
        return parts
