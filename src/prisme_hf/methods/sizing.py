"""Models' shapes and parameter counts, worked out without any weights."""

import math
from dataclasses import replace

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, PreTrainedConfig

from ..config.study import StudyConfig
from ..model.formats import make_editor
from ..model.pointer import Pointer
from ..model.settings import EditorSettings
from ..model.thinking import Editor
from ..training.recipe import Recipe

MATCH_TOLERANCE = 0.02  # between the parameters that two systems add
TOKENS_PER_ITEM = 35  # of the suite, for estimates


def count_parameters(module: nn.Module) -> int:
    """A 4-bit weight is packed, and keeps its true shape in its `quant_state`."""
    unpacked = (getattr(weight, "quant_state", None) or weight for weight in module.parameters())
    return sum(math.prod(weight.shape) for weight in unpacked)


def planned_editor(config: StudyConfig, hidden_size: int, kind: str = "sparse") -> Editor:
    settings = replace(EditorSettings(**config.editor), editor=kind)
    settings.resolve(hidden_size)
    return make_editor(settings, torch.empty(1, hidden_size, device="meta"))


def editor_parameters(config: StudyConfig, hidden_size: int, kind: str = "sparse") -> int:
    """The controller included."""
    return count_parameters(planned_editor(config, hidden_size, kind))


def pointer_parameters(config: StudyConfig) -> int:
    with torch.device("meta"):
        return count_parameters(Pointer(EditorSettings(**config.editor)))


def decoder_config(config: StudyConfig, vocab_size: int | None = None) -> PreTrainedConfig:
    """The backbone's."""
    name = config.backbone.pretrained
    return AutoConfig.from_pretrained(name) if name else llama_config(config, vocab_size)


def llama_config(
    config: StudyConfig, vocab_size: int | None = None, widening: int = 0
) -> LlamaConfig:
    """Of the shape given in the config, with `widening` added to its feed-forward layers."""
    spec = config.backbone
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


def planned_parameters(config: StudyConfig) -> int:
    """The backbone's, by the shape in the config: a pretrained model's own would be a download."""
    return decoder_parameters(llama_config(config))


def planned_tokens(recipe: Recipe) -> int:
    per_step = recipe.batch_size * TOKENS_PER_ITEM + recipe.text_rows * recipe.text_length
    return recipe.steps * per_step
