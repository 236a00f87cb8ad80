"""The model in its two forms. Importing this package registers both.

Nothing here imports the rest of prisme-hf, so these files can travel with a Hub checkpoint.
"""

from transformers import AutoConfig, AutoModelForCausalLM

from .adapter import PrismeAdapterConfig, register_adapter
from .configuration import PrismeConfig
from .modeling import PrismeForCausalLM

__all__ = ["PrismeAdapterConfig", "PrismeConfig", "PrismeForCausalLM"]

AutoConfig.register(PrismeConfig.model_type, PrismeConfig)
AutoModelForCausalLM.register(PrismeConfig, PrismeForCausalLM)
# Every saved checkpoint carries the code, for readers who have not installed the package.
PrismeConfig.register_for_auto_class()
PrismeForCausalLM.register_for_auto_class("AutoModelForCausalLM")
register_adapter()
