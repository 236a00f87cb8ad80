"""The model that a fit is given, as a name that its adapter can load again."""

import copy
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import GenerationConfig, PreTrainedModel

from ..errors import PrismeError
from ..inference.loading import (
    is_adapter,
    is_prisme_adapter,
    load_model,
    load_tokenizer,
    load_words,
    merged,
    read_lm,
    resolve_name,
)
from ..model import PrismeAdapterConfig, PrismeForCausalLM
from ..model.backbone import require_supported, shallow_copy
from ..model.placement import weights_of
from ..runs.folder import BASE
from ..storage import replacing

logger = logging.getLogger(__name__)

_IS_AN_EDITOR = (
    "the model is an adapter of PRISME; name its base as the model, and it as --init-from"
)


@dataclass(frozen=True)
class Base:
    """A backbone whose weights are only in memory, and the folder that they belong in."""

    lm: PreTrainedModel
    tokenizer: Any
    folder: Path

    def store(self) -> None:
        if not self.folder.exists():
            logger.info(f"the adapter will need these weights, so they are saved in {self.folder}")
            with replacing(self.folder) as scratch:
                # transformers loads generation settings that it refuses to save, such as a
                # temperature without sampling. They are kept as they came.
                weights = shallow_copy(self.lm)
                weights.generation_config = GenerationConfig()
                weights.save_pretrained(scratch)
                self.lm.generation_config.to_json_file(scratch / "generation_config.json")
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
        if is_prisme_adapter(name):
            raise PrismeError(_IS_AN_EDITOR)
        tokenizer, _ = load_words(name)
        lm = load_model(name, "float32", always_merges=True)
        _require_plain(lm)
    else:
        lm = _merged_copy(model) if isinstance(model, PeftModel) else model
        _require_plain(lm)
        if tokenizer is None and not lm.name_or_path:
            raise PrismeError("this model was not loaded by name, so pass its tokenizer too")
        if tokenizer is None and _has_weights_of(lm, lm.name_or_path):
            return lm.name_or_path
    return Base(lm, tokenizer or load_tokenizer(lm.name_or_path), (out / BASE).resolve())


def _names_an_adapter(name: str) -> bool:
    return (Path(name).is_dir() or not Path(name).is_absolute()) and is_adapter(name)


def _merged_copy(adapted: PeftModel) -> PreTrainedModel:
    if isinstance(adapted.active_peft_config, PrismeAdapterConfig):
        raise PrismeError(_IS_AN_EDITOR)
    return merged(copy.deepcopy(adapted))


def _require_plain(lm: Any) -> None:
    if not isinstance(lm, PreTrainedModel) or isinstance(lm, PrismeForCausalLM):
        raise PrismeError(
            f"model must be a name, a causal LM or a LoRA on one, not a {type(lm).__name__}"
        )
    if any(isinstance(module, BaseTunerLayer) for module in lm.modules()):
        raise PrismeError("the model has adapter layers; pass it as a PeftModel, or merge them")
    require_supported(lm)


def _has_weights_of(lm: PreTrainedModel, name: str) -> bool:
    stored = read_lm(name, dtype=lm.dtype).state_dict()
    return lm.state_dict().keys() == stored.keys() and all(
        torch.equal(weight.cpu(), stored[key].cpu()) for key, weight in weights_of(lm)
    )
