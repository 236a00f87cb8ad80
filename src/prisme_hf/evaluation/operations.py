"""Operations per decoded token: two for each multiply-add of a matrix product."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.thinking import Editor


def _products(*modules: nn.Module) -> int:
    layers = (
        m for module in modules for m in module.modules() if isinstance(m, nn.Linear | Conv1D)
    )
    return 2 * sum(layer.weight.numel() for layer in layers)


def backbone_operations(lm: PreTrainedModel, context: int) -> int:
    """For a dense decoder whose every layer attends to `context` tokens."""
    config = lm.config.get_text_config()
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    attention = 4 * config.num_hidden_layers * config.num_attention_heads * head_size * context
    return _products(lm.get_decoder(), lm.get_output_embeddings()) + attention


def training_operations(lm: PreTrainedModel, length: int) -> int:
    """Per token of rows of this length. Frozen weights save a third: their own gradients."""
    passes = 3 if head_weight_of(lm).requires_grad else 2
    return passes * backbone_operations(lm, length // 2)


@dataclass(frozen=True)
class Operations:
    backbone: int
    note: int = 0
    context: int = 0
    likeness: int = 0  # the links between columns, made once for all of a token's actions
    action: int = 0
    read_out: int = 0
    forecast: int = 0
    head: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel, context: int) -> "Operations":
        if not isinstance(model, PrismeForCausalLM):
            return cls(backbone_operations(model, context))
        head = model.backbone.get_output_embeddings()
        return cls(
            backbone=backbone_operations(model.backbone, context),
            head=_products(head),
            **_counted(copy.deepcopy(model.editor).cpu(), head.weight.shape[1], context),
        )

    def extra(self, router: str, budget: int, actions: float) -> float:
        """Beyond the backbone, for a token that takes `actions`; a mean gives an estimate."""
        if budget == 0:
            return 0
        decisions = min(actions + 1, budget)
        later = decisions - 1  # before the first action there is nothing to read out
        routing = {
            "value": decisions * self.forecast,
            "value-stop": decisions * self.forecast,
            "entropy": decisions * self.head + later * self.read_out,
            "norm": (later + max(0, later - 1)) * self.read_out,
        }.get(router, 0)
        return (
            self.note
            + self.context
            + actions * self.action
            + min(1, actions) * (self.likeness + self.read_out)
            + routing
        )


@torch.no_grad()
def _counted(editor: Editor, hidden_size: int, context: int) -> dict[str, int]:
    """Each part of one token's thinking, run once on a blank text."""
    counts = {}

    def count(name: str, work: Callable[..., Any], *inputs: Any) -> Any:
        with FlopCounterMode(display=False) as counter:
            result = work(*inputs)
        counts[name] = counter.get_total_flops()
        return result

    head_weight = torch.zeros(1, hidden_size)
    ids = torch.zeros(1, context, dtype=torch.long)
    text = (ids, torch.zeros(1, context, editor.taps, hidden_size), ids == 0)
    earlier = (
        editor.encode_tokens(head_weight, *(part[:, 1:] for part in text)) if context > 1 else None
    )
    memory = count(
        "note", editor.encode_tokens, head_weight, *(part[:, :1] for part in text), None, earlier
    )
    zero = ids[0, :1]
    start = count("context", editor.begin, memory, zero, zero + context - 1, head_weight)
    fixed = count("likeness", editor.fixed_terms, memory, start)
    acted = count("action", editor.act, start, fixed, zero, zero + 1).workspace
    count("read_out", editor.read_out, acted)
    count("forecast", editor.controller.forecast, start)
    return counts
