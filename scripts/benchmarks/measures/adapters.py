"""A token of eight rows, each with its own adapter, against eight LoRAs and the bare backbone."""

import copy

import torch
from peft import (
    LoraConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    set_peft_model_state_dict,
)

from prisme_hf import to_adapter
from prisme_hf.inference.system import Dial

from . import Figures, Options, pretrained, summary
from .subjects import require_actions
from .turns import BARE, Decoder, token_by_token

NAMES = ["default", *(f"task-{number}" for number in range(1, 8))]
DIALS = {f"eight editors, budget {n}": Dial("uniform", n) for n in (1, 4)}
PROMPT = 40


def with_seven_more(model: PeftModel) -> PeftModel:
    for name in NAMES[1:]:
        model.add_adapter(name, copy.deepcopy(model.peft_config[NAMES[0]]))
        set_peft_model_state_dict(model, get_peft_model_state_dict(model), name)
    return model.eval()


@torch.no_grad()
def measure(options: Options) -> Figures:
    continuations, tokens = options.size((2, 11), (1, 3))
    backbone = pretrained.backbone(options)
    editors = with_seven_more(to_adapter(pretrained.system_on(backbone).model))
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    loras = with_seven_more(get_peft_model(pretrained.backbone(options), lora))
    decoders = {BARE: Decoder(backbone)}
    for name, dial in DIALS.items():
        decoders[name] = Decoder(editors, adapter_names=NAMES, **dial.keywords())
    decoders["eight LoRAs of rank 8"] = Decoder(loras, adapter_names=NAMES)

    text = pretrained.prose(len(NAMES), PROMPT + continuations * tokens)
    for decoder in decoders.values():
        decoder.read(text[:, :PROMPT])
    seconds = token_by_token(decoders, torch.stack(text[:, PROMPT:].split(tokens, dim=1)))
    for name, dial in DIALS.items():
        require_actions(torch.cat(decoders[name].actions), dial)
    bare = seconds.pop(BARE)
    return {name: summary(times / bare) for name, times in seconds.items()}
