"""The configuration of `PrismeForCausalLM`."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from .settings import EditorSettings


class PrismeConfig(EditorSettings, PreTrainedConfig):
    """The editor's settings, with the backbone's own config as `text_config`."""

    model_type = "prisme"
    keys_to_ignore_at_inference: ClassVar = ["cache", "actions_taken"]
    sub_configs_defaults: ClassVar = {
        "text_config": SubConfigSpec(config_class=AutoConfig, model_type="llama")
    }

    text_config: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        self.resolve(self.text_config.hidden_size)

    # lm-eval, TRL and pipelines look for these on the outer config.
    @property
    def vocab_size(self) -> int:
        return self.text_config.vocab_size

    @property
    def max_position_embeddings(self) -> int:
        return self.text_config.max_position_embeddings
