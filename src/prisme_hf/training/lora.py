"""LoRA as a baseline: of a given size, or at a learning rate chosen on validation rows."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.helpers import disable_input_dtype_casting
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..errors import DivergedError
from ..model.backbone import decoder_name, decoder_of
from ..ranks import on_first_rank
from .clock import time_spent
from .language import LanguageObjective
from .loop import TrainingContext, train
from .recipe import Recipe
from .validation import Check, has_stalled

logger = logging.getLogger(__name__)

LORA_SCALE = 2
_LEAST_STALL = 50  # steps


class TunedObjective(LanguageObjective):
    def has_converged(self, checks: Sequence[Check], patience: int) -> bool:
        """On few rows, checks are so close and so noisy that two in a row often miss by chance."""
        least = math.ceil(_LEAST_STALL / self.stream.recipe.check_every)
        return has_stalled(checks, max(patience, least))


def lora_of_rank(lm: PreTrainedModel, rank: int) -> PeftModel:
    """LoRA on every linear layer of the decoder."""
    return _with_ranks(lm, dict.fromkeys(_linear_layers(lm), rank))


def lora_of_size(lm: PreTrainedModel, parameters: int) -> PeftModel:
    """LoRA on every linear layer of the decoder, with ranks that add up to `parameters`."""
    costs = {name: _cost_of_a_rank(layer) for name, layer in _linear_layers(lm).items()}
    rank, left = divmod(parameters, sum(costs.values()))
    ranks = dict.fromkeys(costs, rank)
    for name in sorted(costs, key=lambda name: -costs[name]):
        if costs[name] <= 2 * left:  # one more rank brings the total closer
            ranks[name] += 1
            left -= costs[name]
    return _with_ranks(lm, {name: rank for name, rank in ranks.items() if rank})


def until_it_stalls(
    rows: int, batch_size: int, max_epochs: int, patience: int, micro_tokens: int
) -> Recipe:
    """AdamW, with a check every half epoch."""
    epoch = math.ceil(rows / batch_size)
    return Recipe(
        steps=max_epochs * epoch,
        batch_size=batch_size,
        length_pool=min(8, epoch),
        optimiser="adamw",
        warmup_steps=20,
        decay_share=0.2,
        check_every=min(max(10, epoch // 2), 500, max_epochs * epoch),
        patience=patience,
        micro_tokens=micro_tokens,
    )


def train_at_best_rate(
    objective: LanguageObjective,
    rates: Sequence[float],
    context: TrainingContext,
    core_hours: float | None = None,
) -> dict[str, Any]:
    """Try each rate up to the first check; the one with the lowest validation loss trains on.

    It has what the other trials leave of `core_hours`.
    """
    recipe = objective.stream.recipe
    weights = objective.trained_weights()
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    contexts = {rate: context.part(f"rate-{rate:g}") for rate in rates}

    def run(rate: float, pause_at: int | None = None) -> dict[str, Any]:
        objective.zero_grad()
        with torch.no_grad():
            for name, weight in weights.items():
                weight.copy_(start[name])
        at_rate = recipe.model_copy(update={"learning_rate": rate})
        with without_casts(objective.lm):
            return train(objective, at_rate, contexts[rate], pause_at)

    losses = {}
    for rate in rates:
        try:
            if checks := run(rate, recipe.check_every)["checks"]:  # none, if the cap came first
                losses[rate] = checks[0]["loss"]
        except DivergedError:
            logger.warning(f"{context.label}: diverged at a learning rate of {rate:g}")
    chosen = min(losses, key=losses.__getitem__, default=min(rates))
    trials = [{"learning_rate": rate, "loss": loss} for rate, loss in losses.items()]
    if core_hours:
        others = [own.folder for rate, own in contexts.items() if rate != chosen]
        spent = on_first_rank(lambda: sum(time_spent(own)["core_seconds"] for own in others))
        contexts[chosen] = replace(contexts[chosen], allowed_core_seconds=3600 * core_hours - spent)
    record = run(chosen)
    checks = record["checks"]
    ends = range(1, len(checks) + 1)
    stalled = any(objective.has_converged(checks[:n], recipe.patience) for n in ends)
    return record | {"learning_rate": chosen, "trials": trials, "still_improving": not stalled}


def without_casts(lm: PreTrainedModel) -> AbstractContextManager[None]:
    """In bfloat16 autocast gives each product its dtype, so PEFT's own casts would be wasted."""
    return disable_input_dtype_casting(lm, lm.dtype == torch.bfloat16)


def _cost_of_a_rank(layer: Any) -> int:
    """Not from the weight's shape, which a quantised layer has packed."""
    return (
        layer.nx + layer.nf if isinstance(layer, Conv1D) else layer.in_features + layer.out_features
    )


def _linear_layers(lm: PreTrainedModel) -> dict[str, Any]:
    """Those that text passes through, and so none of a multimodal model's other towers."""
    linear = {part for part in lm.get_decoder().modules() if isinstance(part, nn.Linear | Conv1D)}
    layers = decoder_of(lm).named_modules(prefix=decoder_name(lm))
    return {name: layer for name, layer in layers if layer in linear}


def _with_ranks(lm: PreTrainedModel, ranks: dict[str, int]) -> PeftModel:
    lowest = min(ranks.values())
    raised = {re.escape(name): rank for name, rank in ranks.items() if rank > lowest}
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lowest,
        lora_alpha=LORA_SCALE * lowest,
        rank_pattern=raised,
        alpha_pattern={name: LORA_SCALE * rank for name, rank in raised.items()},
        target_modules=list(ranks),
        fan_in_fan_out=isinstance(lm.get_submodule(next(iter(ranks))), Conv1D),
    )
    return get_peft_model(lm, config)
