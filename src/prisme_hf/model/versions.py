"""What differs between the releases of transformers that we support."""

from dataclasses import fields
from typing import Any

import transformers
from packaging.version import Version
from transformers import AutoConfig, configuration_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

_OUTPUTS = {field.name for field in fields(CausalLMOutputWithPast)}

# The cache's name, as an argument and as an output.
CACHE = "cache" if "cache" in _OUTPUTS else "past_key_values"
# Earlier releases also take a list as `output_hidden_states`, but some count from another layer.
SELECTS_LAYERS = Version(transformers.__version__) >= Version("5.27")


def nested_config(name: str) -> dict[str, Any]:
    """A config's `sub_configs_defaults`, for the releases that read it."""
    spec = getattr(configuration_utils, "SubConfigSpec", None)
    return {name: spec(config_class=AutoConfig, model_type="llama")} if spec else {}
