"""A plain decoder with the editor's parameters added, trained by the backbone's recipe."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ..config.study import StudyConfig
from ..errors import PrismeError
from .frozen import Frozen
from .registry import register_system
from .sizing import MATCH_TOLERANCE, editor_parameters, llama_config


@register_system
class Matched(Frozen):
    name = "matched"
    is_size_matched = True
    reads_frozen_states = False

    def check(self, config: StudyConfig) -> None:
        if config.backbone.pretrained:
            raise PrismeError("a pretrained backbone has no matched decoder; leave it out")

    def shape(self, config: StudyConfig, vocab_size: int | None = None) -> PreTrainedConfig:
        spec = config.backbone
        widening = round(editor_parameters(config, spec.width) / (3 * spec.width * spec.layers))
        # Prefer a size that hardware likes, where that still matches.
        aligned = round(widening / 32) * 32
        is_close = abs(aligned - widening) < 0.6 * MATCH_TOLERANCE * widening
        return llama_config(config, vocab_size, aligned if is_close else widening)

    def for_timing(self, config: StudyConfig, backbone: PreTrainedModel) -> Any:
        return AutoModelForCausalLM.from_config(self.shape(config)).to(backbone.device).eval()
