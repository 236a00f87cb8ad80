"""The model that a fit is given, as a name that its adapter can load again."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..errors import PrismeError
from ..model import PrismeAdapterConfig, PrismeForCausalLM
from ..model.backbone import require_supported
from ..model.placement import weights_of
from ..scoring.loading import base_of, is_adapter, load_lm, load_tokenizer, load_words, resolve_name
from ..storage import replacing
from ..terminal import say

BASE = "base"  # the folder of a fit that holds a backbone which exists nowhere else


@dataclass(frozen=True)
class Base:
    """A backbone whose weights are only in memory, and the folder that they belong in."""

    lm: PreTrainedModel
    tokenizer: Any
    folder: Path

    def store(self) -> None:
        if not self.folder.exists():
            say(f"the adapter will need these weights, so they are saved in {self.folder}")
            with replacing(self.folder) as scratch:
                self.lm.save_pretrained(scratch)
                self.tokenizer.save_pretrained(scratch)
        if not _has_weights_of(self.lm, str(self.folder)):
            raise PrismeError(f"{self.folder} holds other weights; choose a new folder")


def find_base(model: Any, tokenizer: Any, out: Path) -> str | Base:
    """The name of a stored model that is exactly `model`, or else what has to be stored."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise PrismeError("a model that is given by name brings its own tokenizer")
        name = os.fspath(model)
        if not _names_an_adapter(name):
            return name
        name = resolve_name(name)
        _refuse_editor(PeftConfig.from_pretrained(name))
        tokenizer, _ = load_words(name)
        lm = _merged(PeftModel.from_pretrained(load_lm(base_of(name), "float32"), name))
    else:
        lm = _merged(copy.deepcopy(model)) if isinstance(model, PeftModel) else model
        _require_plain(lm)
        if tokenizer is None and not lm.name_or_path:
            raise PrismeError("this model was not loaded by name, so pass its tokenizer too")
        if tokenizer is None and _has_weights_of(lm, lm.name_or_path):
            return lm.name_or_path
    return Base(lm, tokenizer or load_tokenizer(lm.name_or_path), (out / BASE).resolve())


def _names_an_adapter(name: str) -> bool:
    return (Path(name).is_dir() or not Path(name).is_absolute()) and is_adapter(name)


def _merged(adapted: PeftModel) -> PreTrainedModel:
    _refuse_editor(adapted.active_peft_config)
    if adapted.active_peft_config.is_prompt_learning:
        raise PrismeError("a prompt-learning adapter cannot be merged into a backbone")
    return adapted.merge_and_unload()


def _refuse_editor(config: Any) -> None:
    if isinstance(config, PrismeAdapterConfig):
        raise PrismeError(
            "the model is an adapter of PRISME; name its base as the model, and it as --init-from"
        )


def _require_plain(lm: Any) -> None:
    if not isinstance(lm, PreTrainedModel) or isinstance(lm, PrismeForCausalLM):
        raise PrismeError(
            f"model must be a name, a causal LM or a LoRA on one, not a {type(lm).__name__}"
        )
    if any(isinstance(module, BaseTunerLayer) for module in lm.modules()):
        raise PrismeError("the model has adapter layers; pass it as a PeftModel, or merge them")
    require_supported(lm)


def _has_weights_of(lm: PreTrainedModel, name: str) -> bool:
    stored = AutoModelForCausalLM.from_pretrained(name, dtype=lm.dtype).state_dict()
    return lm.state_dict().keys() == stored.keys() and all(
        torch.equal(weight.cpu(), stored[key].cpu()) for key, weight in weights_of(lm)
    )
