"""Analytic operations per decoded token: two for each multiply-add of a matrix product."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..model import PrismeForCausalLM
from ..model.format_2 import Format2Editor
from ..model.ladder import ECHO_HEADS, ECHO_SIZE, REACH
from ..model.settings import SLOTS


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
    passes = 3 if lm.get_output_embeddings().weight.requires_grad else 2
    return passes * backbone_operations(lm, length // 2)


@dataclass(frozen=True)
class Operations:
    backbone: int
    note: int = 0
    context: int = 0
    likeness: int = 0  # to the recent tokens, once for all of a token's actions
    action: int = 0
    read_out: int = 0
    forecast: int = 0
    head: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel, context: int) -> "Operations":
        if not isinstance(model, PrismeForCausalLM):
            return cls(backbone_operations(model, context))
        editor = model.editor
        controller = editor.controller
        return cls(
            backbone=backbone_operations(model.backbone, context),
            forecast=_products(controller) + (SLOTS - 1) * _products(controller.slot_advantage),
            head=_products(model.get_output_embeddings()),
            **(_format_2 if isinstance(editor, Format2Editor) else _format_1)(editor, context),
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


def _writing(editor: Any, *feed_forward: nn.Module) -> int:
    kind = editor.settings.editor
    once = _products(*feed_forward) + (0 if kind == "recurrent" else _products(editor.read_slots))
    return once * (SLOTS if kind == "dense" else 1)


def _format_2(editor: Any, context: int) -> dict[str, int]:
    settings = editor.settings
    code = settings.code_size
    inner = settings.heads * settings.head_size
    near = min(context, REACH)
    echo = near * (code + ECHO_HEADS * (near + ECHO_SIZE))
    attention = settings.ladder_layers * near * 2 * inner
    coding = 2 * editor.reader.coder.numel()
    per_column = 2 * settings.heads * inner + 2 * code + editor.match.out_features
    look = _products(editor.read_total, editor.query, editor.match, editor.gate, editor.mix_values)
    return {
        "note": _products(editor.reader) + coding + 2 * (echo + attention),
        "context": _products(editor.relevance),
        "likeness": 2 * settings.context_window * code * context,
        "action": look + 2 * per_column * context + _writing(editor, editor.feed_forward),
        "read_out": _products(editor.write) + coding,
    }


def _format_1(editor: Any, context: int) -> dict[str, int]:
    settings = editor.settings
    heads = settings.heads
    per_column = heads * heads * settings.head_size + (1 + heads) * settings.width
    per_column += editor.match.out_features
    look = _products(editor.read_total, editor.query, editor.match, editor.gate, editor.mix_notes)
    return {
        "note": _products(editor.note_token, editor.note_hidden, editor.key),
        "context": _products(editor.context_hidden, editor.context_notes),
        "likeness": 2 * settings.context_window * settings.width * context,
        "action": look
        + 2 * per_column * context
        + _writing(editor, editor.expand, editor.contract),
        "read_out": _products(editor.write, editor.note_token),
    }
