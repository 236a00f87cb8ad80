"""Rollouts: all eight actions of every scored token, and its loss after each."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ..allocator import release_free_memory
from ..data.rows import Indices, TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of
from ..model.memory import Memory
from ..model.routers import Head, Router
from ..model.settings import MAX_BUDGET
from ..model.thinking import SHUT_BELOW, ActionResult, Route
from ..model.workspace import Workspace
from ..ranks import map_shared
from .sampled_softmax import HeadSampler, SampledHead
from .states import StateStore
from .teacher_forcing import batch_tokens, read_features, score_tokens, scored_workspaces

# Each tensor is [tokens, ...], or [tokens, steps, ...] where it was taken at every step.
Rollout = dict[str, Tensor]
# What to keep of one action, given the router and the workspace before it.
Observer = Callable[[Router, Workspace, ActionResult], Mapping[str, Tensor]]
RouterMaker = Callable[[Head, Tensor], Router]  # given the head, and a number for each token


class _Unstopping(Router):
    def __init__(self, router: Router) -> None:
        self.router = router

    def route(self, workspace: Workspace, budget: int) -> Route:
        return Route(*self.router.pair(workspace))


@torch.no_grad()
def roll_out(
    model: PrismeForCausalLM,
    rows: TokenRows | StateStore,
    routes: Sequence[tuple[RouterMaker, Observer]],
    label: str,
    sampler: HeadSampler | None = None,
) -> list[Rollout]:
    """One rollout for each of `routes`, from stored features or one pass of the backbone.

    Each has `row`, `is_last`, `is_open` and `context` per token, `loss` and `right` after 0 to 8
    actions, and whatever its observer keeps.
    """
    release_free_memory()
    lm = model.backbone
    store = rows if isinstance(rows, StateStore) else None
    rows = rows.rows if isinstance(rows, StateStore) else rows

    def run(group: Indices) -> list[list[Rollout]]:
        batch = rows.batch(group).to(lm.device)
        features = store[batch] if store else read_features(lm, batch, model.editor.taps)
        memory, chunks = scored_workspaces(lm, model.editor, batch, features)
        numbers = batch.rows[batch.scored.nonzero()[:, 0]]
        sampled = sampler(rows[group]) if sampler else None
        head: Head = sampled.logits if sampled else partial(logits_of, lm)
        routers = [make(head, numbers) for make, _ in routes]
        return [
            [
                _follow(model, batch, memory, chunk, router, observe, sampled)
                for router, (_, observe) in zip(routers, routes, strict=True)
            ]
            for chunk in chunks
        ]

    groups = rows.by_length(batch_tokens(lm))
    pieces = [piece for chunks in map_shared(run, groups, label) for piece in chunks]
    return [join(parts) for parts in zip(*pieces, strict=True)]


def join(rollouts: Sequence[Rollout]) -> Rollout:
    return {key: torch.cat([rollout[key] for rollout in rollouts]) for key in rollouts[0]}


def _follow(
    model: PrismeForCausalLM,
    batch: TokenBatch,
    memory: Memory,
    start: Workspace,
    router: Router,
    observe: Observer,
    head: SampledHead | None,
) -> Rollout:
    editor = model.editor
    targets = batch.targets[start.sequence, start.cache_position]
    by_step: dict[str, list[Tensor]] = defaultdict(list)
    workspaces = [start]
    for result in editor.actions(memory, start, _Unstopping(router), MAX_BUDGET):
        for key, value in observe(router, workspaces[-1], result).items():
            by_step[key].append(value)
        workspaces.append(result.workspace)
    for workspace in workspaces:
        loss, right = score_tokens(model.backbone, editor.read_out(workspace), targets, head)
        by_step["loss"].append(loss)
        by_step["right"].append(right)
    rollout = {key: torch.stack(values, 1) for key, values in by_step.items()}
    is_last = start.cache_position == batch.mask.sum(1)[start.sequence] - 1
    rollout |= {"row": batch.rows[start.sequence], "is_last": is_last, "context": start.context}
    rollout["is_open"] = start.relevance > SHUT_BELOW
    return {key: value.cpu() for key, value in rollout.items()}
