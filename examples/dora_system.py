"""A system of your own: DoRA, trained on the same batches as every other adapter.

prisme run smoke 'systems=[frozen,prisme,dora]' --plugin examples/dora_system.py --out runs/dora
"""

from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model

from prisme_hf import SystemSpec, register_system


@register_system
class Dora(SystemSpec):
    name = "dora"

    def build(self, setup: Any) -> PeftModel:
        config = LoraConfig(task_type="CAUSAL_LM", r=4, use_dora=True, target_modules="all-linear")
        return get_peft_model(setup.load_backbone(), config)
