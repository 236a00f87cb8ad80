"""Oracles: try every route against the target. They are ceilings, and no router can select them.

The best of many noisy tries gains something even where the tries mean nothing. So each oracle has
a control that picks among as many random perturbations, of the same size, of the mean result.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..data.examples import Example
from ..inference.system import Dial, System
from ..model.backbone import logits_of
from ..model.memory import Memory
from ..model.settings import SLOTS
from ..model.thinking import Editor, with_open_gate
from ..model.workspace import Workspace
from ..ranks import map_shared
from ..training.sampled_softmax import has_plain_head, with_head_for
from ..training.teacher_forcing import read_features, score_tokens, scored_workspaces
from .prediction import Prediction

PAIRS = (~torch.eye(SLOTS, dtype=torch.bool)).nonzero()  # [240, 2]
TOLERANCE = 1e-4  # nats; without it, nothing is ruled out where every try is all but sure
_TRIES_AT_ONCE = 32
_RIVAL_TOKENS = 256


@torch.no_grad()
def consult_oracle(
    system: System, examples: Sequence[Example], steps: int
) -> dict[Dial, list[Prediction]]:
    """Teacher-forced results of the best route of `steps` actions, and of its control."""
    lm = system.backbone
    editor = system.model.editor
    rows = system.prompting.encode(system.tokenizer, examples)

    def run(number: int) -> list[Prediction]:
        batch = rows.batch(np.array([number])).to(lm.device)
        memory, chunks = scored_workspaces(lm, editor, batch, read_features(lm, batch, editor.taps))
        generator = torch.Generator().manual_seed(number)
        best: tuple[list[tuple[float, bool]], ...] = ([], [])
        for token in (token for chunk in chunks for token in with_open_gate(chunk).split(1)):
            totals = all_routes(editor, memory, token, steps)
            centre = totals.mean(0)
            noise = torch.randn(totals.shape, generator=generator)
            perturbed = centre + noise.to(totals) * (totals - centre).square().mean().sqrt()
            target = batch.targets[token.sequence, token.cache_position]
            for found, tries in zip(best, (totals, perturbed), strict=True):
                edited = editor.edited(token, tries)
                found.append(best_try(lm, edited, target))
        return [_as_prediction(system, examples[number], found, steps) for found in best]

    name = f"oracle{steps}"
    oracle, control = zip(*map_shared(run, range(len(examples)), name), strict=True)
    return {Dial(name, steps): list(oracle), Dial(f"{name}-noise", steps): list(control)}


def best_try(lm: PreTrainedModel, tries: Tensor, target: Tensor) -> tuple[float, bool]:
    """The lowest loss of [tries, d], to within `TOLERANCE`, and whether that try is right.

    A loss over part of the vocabulary is never above the loss over all of it. So tries meet the
    whole head in order of that bound, and only while they could still win.
    """
    bounds = _loss_bounds(lm, tries, target)
    best = (math.inf, False)
    for chosen in bounds.argsort().split(_TRIES_AT_ONCE):
        if bounds[chosen[0]] > best[0] - TOLERANCE:
            break
        losses, right = score_tokens(lm, tries[chosen], target.expand(len(chosen)))
        best = min(best, (float(losses.min()), bool(right[losses.argmin()])))
    return best


def _loss_bounds(lm: PreTrainedModel, tries: Tensor, target: Tensor) -> Tensor:
    """Each try's loss among the target and the tokens that a sample of the tries favour."""
    if not has_plain_head(lm):
        return tries.new_zeros(len(tries))
    sample = tries[:: math.ceil(len(tries) / _TRIES_AT_ONCE)]
    favour = logits_of(lm, sample).float().log_softmax(-1).amax(0).index_fill(0, target, math.inf)
    ids = favour.topk(min(_RIVAL_TOKENS, len(favour))).indices  # the target comes first
    head = with_head_for(lm, ids)
    return score_tokens(head, tries, torch.zeros_like(target).expand(len(tries)))[0]


def all_routes(editor: Editor, memory: Memory, workspace: Workspace, steps: int) -> Tensor:
    """sum(Z) after every route of `steps` actions: [tokens * 240 ** steps, size]."""
    if steps == 0:
        return workspace.total
    totals = []
    routes = torch.arange(len(workspace) * len(PAIRS))
    for some in routes.split(editor.tokens_at_once(memory.length)):
        device = workspace.index.device
        copies = workspace.select((some // len(PAIRS)).to(device))
        source, target = PAIRS[some % len(PAIRS)].to(device).unbind(1)
        after = editor.act(copies, editor.fixed_terms(memory, copies), source, target)
        totals.append(all_routes(editor, memory, after.workspace, steps - 1))
    return torch.cat(totals)


def _as_prediction(
    system: System, example: Example, tokens: list[tuple[float, bool]], steps: int
) -> Prediction:
    losses, right = zip(*tokens, strict=True)
    answer = system.prompting.reference(example)
    count = len(tokens) - 1
    prediction = answer if all(right) else None
    return Prediction(
        example.id, None, prediction, answer, float(np.mean(losses)), count, count * steps, steps
    )
