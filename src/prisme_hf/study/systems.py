"""The study's untrained models, and the parameter matching between them."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedConfig

from ..errors import PrismeError
from ..model import PrismeForCausalLM
from ..model.editor import Editor
from .config import EDITORS, StudyConfig

MATCH_TOLERANCE = 0.02


def count_parameters(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def editor_parameters(config: StudyConfig, hidden_size: int, kind: str = "sparse") -> int:
    """The controller included."""
    settings = replace(config.editor_settings(), editor=kind)
    settings.resolve(hidden_size)
    return count_parameters(Editor(settings, torch.empty(1, hidden_size, device="meta")))


def decoder_config(
    config: StudyConfig, system: str = "frozen", vocab_size: int | None = None
) -> PreTrainedConfig:
    """The backbone's config; for `matched`, with the editor's parameters added to its layers."""
    spec, widening = config.backbone, 0
    if spec.pretrained:
        return AutoConfig.from_pretrained(spec.pretrained)
    if system == "matched":
        widening = round(editor_parameters(config, spec.width) / (3 * spec.width * spec.layers))
        # Prefer a size that hardware likes, where that still matches.
        aligned = round(widening / 32) * 32
        widening = (
            aligned if abs(aligned - widening) < 0.6 * MATCH_TOLERANCE * widening else widening
        )
    return LlamaConfig(
        vocab_size=vocab_size or spec.vocab_size,
        hidden_size=spec.width,
        num_hidden_layers=spec.layers,
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.key_value_heads,
        intermediate_size=spec.feed_forward + widening,
        max_position_embeddings=spec.context,
        initializer_range=spec.init_std,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,  # the tokenizer's one special token
        pad_token_id=None,
    )


def decoder_parameters(config: PreTrainedConfig) -> int:
    with torch.device("meta"):
        return count_parameters(AutoModelForCausalLM.from_config(config))


def new_editor(config: StudyConfig, backbone: Any, system: str, seed: int) -> PrismeForCausalLM:
    torch.manual_seed(seed)
    settings = {"route_seed": seed, **config.editor, "editor": EDITORS[system]}
    return PrismeForCausalLM.from_backbone(backbone, **settings)


def require_matched(system: str, added: int, reference: int) -> None:
    if abs(added - reference) > MATCH_TOLERANCE * reference:
        raise PrismeError(
            f"{system} adds {added:,} parameters and the PRISME editor {reference:,}, which is "
            f"more than {MATCH_TOLERANCE:.0%} apart; change editor.width"
        )
