"""The configuration of `PrismeForCausalLM`."""

from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from .settings import EditorSettings
from .versions import CACHE, nested_config


class _TextContext:
    """A multimodal config's attribute for its language model's context. It is never saved."""

    def __get__(self, config: Any, owner: type | None = None) -> Any:
        return self if config is None else config.get_text_config().max_position_embeddings


class PrismeConfig(EditorSettings, PreTrainedConfig):
    """The editor's settings, with the backbone's own config as `text_config`."""

    model_type = "prisme"
    keys_to_ignore_at_inference: ClassVar = [CACHE, "actions_taken"]
    sub_configs: ClassVar = {"text_config": AutoConfig}
    sub_configs_defaults: ClassVar = nested_config("text_config")

    text_config: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            stored = {"model_type": "llama"} | (self.text_config or {})
            self.text_config = AutoConfig.for_model(**stored)
        super().__post_init__(**kwargs)
        self.resolve(self.get_text_config().hidden_size)
        # lm-eval looks only one `text_config` down, first for this name, and else assumes 2,048.
        is_multimodal = self.get_text_config() is not self.text_config
        if is_multimodal and not hasattr(self.text_config, "n_positions"):
            type(self.text_config).n_positions = _TextContext()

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
