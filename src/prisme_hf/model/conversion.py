"""From one form to the other. The backbone's weights are shared, and the source stays usable."""

from typing import Any

from peft import PeftModel, get_peft_model

from .adapter import PrismeAdapterConfig, without_adapter
from .backbone import shallow_copy
from .errors import UnsupportedError
from .modeling import PrismeForCausalLM
from .signature import signature
from .thinking import Editor


def to_adapter(model: PrismeForCausalLM) -> PeftModel:
    """The same editor as a PEFT adapter, which saves without the backbone."""
    lm = shallow_copy(model.backbone)
    settings = model.config.editor_settings()
    adapted = get_peft_model(lm, PrismeAdapterConfig(**settings, backbone_signature=signature(lm)))
    lm.prisme_parts().editor.load_state_dict(model.editor.state_dict())
    adapted.generation_config = model.generation_config
    return adapted.eval()


def from_adapter(adapted: Any) -> PrismeForCausalLM:
    """The active adapter and its backbone as one model, which saves as one checkpoint."""
    parts = adapted.prisme_parts() if hasattr(adapted, "prisme_parts") else None
    if parts is None or not isinstance(parts.editor, Editor):
        raise UnsupportedError(f"this {type(adapted).__name__} has no active PRISME adapter")
    return PrismeForCausalLM.from_editor(without_adapter(parts.lm), parts.editor)
