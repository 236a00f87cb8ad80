"""A system to score: a model with its tokenizer and its way of prompting."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file

from ..data import prompting as prompting_module
from ..data.prompting import Prompting
from ..errors import PrismeError
from ..model import PrismeAdapterConfig, PrismeForCausalLM
from ..model.conversion import from_adapter
from ..model.fast import fast_backbone
from ..model.routers import router_class
from ..model.settings import STUDY_BUDGETS, check_budget
from ..ranks import world


class Dial(NamedTuple):
    router: str
    budget: int

    def keywords(self) -> dict[str, Any]:
        return {} if self == NO_DIAL else self._asdict()


NO_DIAL = Dial("none", 0)  # of a model without an editor
LADDER = tuple(Dial("uniform", budget) for budget in (0, *STUDY_BUDGETS))


@dataclass(frozen=True)
class System:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting

    @property
    def thinks(self) -> bool:
        return isinstance(self.model, PrismeForCausalLM)

    @property
    def backbone(self) -> PreTrainedModel:
        return self.model.backbone if self.thinks else self.model

    def on_fast_path(self) -> "System":
        model = self.model.set_fast_path() if self.thinks else fast_backbone(self.model)
        return replace(self, model=model)

    def dial(self, router: str | None = None, budget: int | None = None) -> Dial:
        """The checkpoint's own defaults fill in what is not given."""
        if not self.thinks:
            if router or budget:
                raise PrismeError(
                    "this model has no PRISME editor, so it takes no budget or router"
                )
            return NO_DIAL
        router_class(router := router or self.model.config.router)
        return Dial(router, check_budget(self.model.config.budget if budget is None else budget))


def load_system(name: str | os.PathLike[str]) -> System:
    """A PRISME checkpoint, any causal LM, or any PEFT adapter: from a folder or the Hub."""
    name = resolve_name(name)
    if _find(name, "adapter_config.json") and not _find(name, "config.json"):
        if not _find(name, "adapter_model.safetensors"):
            raise PrismeError(f"{name} has no adapter_model.safetensors, and no pickle is loaded")
        config = PeftConfig.from_pretrained(name)
        base = config.base_model_name_or_path
        model = PeftModel.from_pretrained(load_lm(base), name)
        is_ours = isinstance(config, PrismeAdapterConfig)
        model = from_adapter(model) if is_ours else merged(model)
    else:
        base, model = name, load_lm(name)
    tokenizer = load_tokenizer(name if _find(name, "tokenizer_config.json") else base)
    stored = _find(name, prompting_module.FILE)
    prompting = Prompting.load(Path(stored)) if stored else Prompting.for_tokenizer(tokenizer)
    return System(model.eval(), tokenizer, prompting)


def resolve_name(name: str | os.PathLike[str]) -> str:
    """A folder's absolute path, or a Hub name. A mistyped path is not sent to the Hub."""
    text, path = os.fspath(name), Path(name).expanduser()
    if path.is_dir():
        if not any((path / file).exists() for file in ("config.json", "adapter_config.json")):
            raise PrismeError(f"{text} holds no model; in a run folder, look under seed-N/")
        return str(path.resolve())
    is_path = path.is_absolute() or text.startswith(".") or text.count("/") > 1
    if is_path or path.exists() or ("/" in text and path.parent.is_dir()):
        raise PrismeError(f"{text} is not a model's folder")
    return text


def load_lm(name: str | os.PathLike[str]) -> PreTrainedModel:
    """On this process's device. A CPU gets float32, in which it is many times faster."""
    device = world().device
    dtype = torch.float32 if device.type == "cpu" else "auto"
    try:
        model = AutoModelForCausalLM.from_pretrained(
            resolve_name(name), dtype=dtype, use_safetensors=True
        )
    except SafetensorError as error:
        raise PrismeError(f"the weights of {name} are damaged: {error}") from None
    return model.to(device)


def load_tokenizer(name: str | os.PathLike[str]) -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(name)


def merged(adapted: PeftModel) -> PreTrainedModel:
    """Merged as for deployment, so that a baseline pays no latency that it need not."""
    if adapted.active_peft_config.is_prompt_learning:
        raise PrismeError("prompt-learning adapters cannot be scored here; give their predictions")
    try:
        return adapted.merge_and_unload()
    except (NotImplementedError, AttributeError):
        return adapted.get_base_model()


def _find(name: str, file: str) -> str | None:
    try:
        return cached_file(name, file)
    except OSError:  # if the whole repository is missing, loading it says so
        return None


@contextmanager
def greedy(model: PreTrainedModel, stop_token_ids: tuple[int, ...] = ()) -> Iterator[None]:
    """Put aside the model's own sampling, penalties and length limits."""
    own, stops = model.generation_config, list(stop_token_ids)
    model.generation_config = GenerationConfig(
        do_sample=False, eos_token_id=stops or None, pad_token_id=stops[0] if stops else 0
    )
    try:
        yield
    finally:
        model.generation_config = own
