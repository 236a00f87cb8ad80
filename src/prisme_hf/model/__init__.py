"""The model, as a transformers model and as a PEFT adapter. Importing this package registers both.

PRISME is a small recurrent module, the *editor*, between a frozen LM's last hidden state h and its
head. Every token of a text is encoded once into a *memory*. The token that predicts the next one
then *thinks*: it takes one *glance* at the text, which is attention, and up to 8 *actions*, each a
round of message passing between *marks*, short vectors on the text's tokens. Then

    h' = h + gate * ((t0 - 1) h + t1 glance + t2 marks + t3 probe)

where the gate shuts on text that is not the task's, and the probe is a linear classifier of the
task's labels, or a pointer at spans of the prompt. With no action, h' = h: the glance is
dropped too.

Read in this order:

- `editor.py` joins the parts: `reader.py` (fixed inputs and outputs, with `features.py` and
  `spelling.py`), `glance.py` (with `attention.py`), `marks.py` (with `links.py` and `salience.py`)
  and `probe.py` or `span_probe.py` (with `pointer.py`, `matching.py` and `heads.py`).
  `settings.py` has their sizes, and `memory.py` and `workspace.py` their state.
- `thinking.py` is the loop over actions, which `routers.py` and `controller.py` stop.
- `modeling.py` and `adapter.py` are the two forms. They share `forward.py` and `cache.py`.
- `format_1.py` and `format_2.py` are earlier editors, which only stored models need.
  `formats.py` picks the class.

In shapes, d is the backbone's hidden size, and `tokens` counts those that are thinking. Nothing
here imports the rest of prisme-hf, so these files can travel with a Hub checkpoint.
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
