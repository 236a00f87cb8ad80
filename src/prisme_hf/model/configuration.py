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
        self.resolve(self.get_text_config().hidden_size)

    def get_text_config(self, *args: Any, **kwargs: Any) -> Any:
        """A multimodal backbone has a `text_config` of its own."""
        return self.text_config.get_text_config(*args, **kwargs)

    # lm-eval, TRL and pipelines look for these on the outer config.
    @property
    def vocab_size(self) -> int:
        return self.get_text_config().vocab_size

    @property
    def max_position_embeddings(self) -> int:
        return self.get_text_config().max_position_embeddings
