"""The editor as a PEFT adapter, injected between a model's decoder and its head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from peft import PeftConfig, mapping
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from .backbone import (
    decoder_name,
    decoder_of,
    head_weight_of,
    require_supported,
    shallow_copy,
    text_config,
    tokenizer_of,
)
from .errors import UnsupportedError
from .formats import make_editor
from .forward import (
    Parts,
    SequenceEditors,
    decode,
    forward,
    prepare_inputs_for_generation,
    refuse_continuous_batching,
)
from .private import ADAPTER_OVERRIDES, EDITORS, LayerHooks, TunerHooks, keep_picklable
from .settings import EditorSettings
from .signature import signature, signature_mismatch
from .thinking import Editor
from .versions import CACHE

NO_ADAPTER = "__base__"  # PEFT's name for it
_ROW_ADAPTERS: ContextVar[Sequence[str] | None] = ContextVar("row_adapters", default=None)


class PrismePeftType(str, Enum):  # noqa: UP042 - PEFT's own enum has this form
    """`register_peft_method` accepts only members of PEFT's enum, so we bring our own."""

    PRISME = "PRISME"


@dataclass
class PrismeAdapterConfig(EditorSettings, PeftConfig):
    """The editor's settings. `backbone_signature` is filled in when the adapter is attached.

    `stop_token_ids` end an answer. PEFT loads no generation config, so they are kept here. Unless
    `spelt_tokens` is given, the editor learns its spellings from the base model's tokenizer.
    """

    task_type: str | None = "CAUSAL_LM"
    backbone_signature: dict[str, Any] | None = None
    stop_token_ids: list[int] | None = None
    spelt_tokens: Any = None
    target_modules = None  # always the whole decoder

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = PrismePeftType.PRISME
        # Stored configs state the size of their table, but for the formats that have none.
        self.finds_tokenizer = self.spelt_tokens is None and self.prisme_format >= 3
        self.spelt_tokens = self.spelt_tokens or 0
        self.check()


class PrismeLayer(LayerHooks, nn.Module, BaseTunerLayer):
    """Stands in for the whole decoder, the only module that sees mask, positions and cache."""

    adapter_layer_names = (EDITORS,)

    def __init__(self, lm: PreTrainedModel) -> None:
        super().__init__()
        self.base_layer = decoder_of(lm)
        self.prisme_editors = nn.ModuleDict()
        self.owner = (lm,)  # in a tuple, so that the parent does not become a child
        self.own_stops = lm.generation_config.eos_token_id  # restored when the adapters go
        self.unverified: set[str] = set()  # adapters whose saved weights are still to arrive

    def parts(self, lm: PreTrainedModel) -> Parts:
        active = [name for name in self.active_adapters if name in self.prisme_editors]
        if self.disable_adapters or not active:
            return Parts(lm, self.base_layer, None)
        if (names := self._row_adapters()) is not None:
            editors = {name: self._editor(name) for name in names if name != NO_ADAPTER}
            return Parts(lm, self.base_layer, SequenceEditors(names, editors))
        if len(active) > 1:
            raise UnsupportedError(
                f"one PRISME adapter can be active at a time, not {', '.join(active)}"
            )
        return Parts(lm, self.base_layer, self._editor(active[0]))

    @staticmethod
    @torch.compiler.disable
    def _row_adapters() -> Sequence[str] | None:
        return _ROW_ADAPTERS.get()

    def _editor(self, name: str) -> Editor:
        editor = self.prisme_editors[name]
        assert isinstance(editor, Editor)
        if editor.training and not self.owner[0].training:
            editor.eval()  # PEFT starts an adapter in training mode, even on a model that is not
        if name in self.unverified:
            _refuse_missing([k for k, v in editor.state_dict().items() if v.isnan().any()])
            self.unverified.remove(name)
        return editor

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Trainers that apply the head themselves call this, so it returns edited states."""
        return decode(self.parts(self.owner[0]), *args, **kwargs)[0]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "base_layer" or name.startswith("__"):
                raise
            return getattr(self.base_layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """New embeddings are set on what the model takes for its decoder, and belong inside it."""
        decoder = getattr(self, "base_layer", None) if isinstance(value, nn.Module) else None
        if decoder is not None and name in dict(decoder.named_children()):
            setattr(decoder, name, value)
        else:
            super().__setattr__(name, value)


def _parts(lm: PreTrainedModel) -> Parts:
    layer = decoder_of(lm)
    assert isinstance(layer, PrismeLayer)
    return layer.parts(lm)


def _repeat_names(lm: PreTrainedModel, prompts: int, copies: int) -> None:
    """Until `naming_rows` ends. Names that are not one for each prompt must be one for each row."""
    names = _ROW_ADAPTERS.get()
    if names is not None and len(names) == prompts:
        _ROW_ADAPTERS.set([name for name in names for _ in range(copies)])


def _keep_actions_out_of_predictions(config: Any) -> None:
    """`Trainer` hands `compute_metrics` every output that the config does not name here.

    It is set on the class where possible, since a config's own attributes are saved with the model.
    """
    name = "keys_to_ignore_at_inference"
    ignored = getattr(config, name, [CACHE])
    if "actions_taken" not in ignored:
        setattr(config if name in vars(config) else type(config), name, [*ignored, "actions_taken"])


def _bind_methods(lm: PreTrainedModel) -> None:
    for name, function in BOUND_METHODS.items():
        setattr(lm, name, partial(function, lm))  # a bound method would not unpickle


# Bound onto the base model, which then has the same forward as `PrismeForCausalLM`.
BOUND_METHODS: dict[str, Callable[..., Any]] = {
    **ADAPTER_OVERRIDES,
    "forward": forward,
    "prepare_inputs_for_generation": prepare_inputs_for_generation,
    "init_continuous_batching": refuse_continuous_batching,
    "prisme_parts": _parts,
    "prisme_repeat_names": _repeat_names,
    "prisme_bind_methods": _bind_methods,
}


class PrismeTuner(TunerHooks, BaseTuner):
    prefix = "prisme_"
    tuner_layer_cls = PrismeLayer

    def target_name(self) -> str:
        return decoder_name(self.model)

    def attach(self, config: PrismeAdapterConfig, adapter_name: str) -> None:
        lm: Any = self.model
        layer = getattr(lm, decoder_name(lm), None)
        bare = without_adapter(lm) if isinstance(layer, PrismeLayer) else lm
        require_supported(bare)
        keep_picklable(bare)
        expected = config.backbone_signature
        is_being_loaded = expected and config.inference_mode
        if expected and (mismatch := signature_mismatch(expected, bare)):
            raise UnsupportedError(
                f"this adapter belongs to another backbone: {mismatch}. Load the one it was "
                "trained on, or set backbone_signature to None in its config to use it anyway"
            )
        if not (expected or config.inference_mode):
            config.require_current()
        config.backbone_signature = signature(bare)
        _keep_actions_out_of_predictions(lm.config)
        config.resolve(text_config(lm).hidden_size)
        if not isinstance(layer, PrismeLayer):
            layer = PrismeLayer(lm)
            setattr(lm, decoder_name(lm), layer)
            _bind_methods(lm)
        if config.stop_token_ids:
            own = lm.generation_config.eos_token_id
            own = own if isinstance(own, list) else [] if own is None else [own]
            lm.generation_config.eos_token_id = list(dict.fromkeys(config.stop_token_ids + own))
        learns_spellings = config.finds_tokenizer and not is_being_loaded
        if learns_spellings:
            config.spelt_tokens = 0  # the config may have served another backbone
        editor: Any = make_editor(config, head_weight_of(lm))
        if learns_spellings and (tokenizer := tokenizer_of(lm, config.revision)):
            editor.learn_spellings(tokenizer)
        # TRL makes a reference adapter from another's very config, and copies only parameters.
        for twin in (other for other in layer.prisme_editors.values() if other.settings is config):
            for ours, theirs in zip(editor.buffers(), twin.buffers(), strict=True):
                ours.copy_(theirs)
        layer.prisme_editors[adapter_name] = editor
        if is_being_loaded:
            # transformers' own loader only logs missing weights. Marked, they fail at first use.
            layer.unverified.add(adapter_name)
            for tensor in editor.state_dict().values():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    @contextmanager
    def naming_rows(self, adapter_names: Sequence[str] | None) -> Iterator[None]:
        """Give each row of the batch the adapter that PEFT's `adapter_names` names."""
        if unknown := set(adapter_names or ()) - {NO_ADAPTER, *self.peft_config}:
            raise UnsupportedError(f"adapter_names has no adapter's name: {min(unknown)}")
        token = _ROW_ADAPTERS.set(_ROW_ADAPTERS.get() if adapter_names is None else adapter_names)
        try:
            yield
        finally:
            _ROW_ADAPTERS.reset(token)

    def detach(self) -> nn.Module:
        lm: Any = self.model
        lm.generation_config.eos_token_id = decoder_of(lm).own_stops
        _strip(lm)
        return lm

    @staticmethod
    def check_weights(model: nn.Module, adapter_name: str, weights: dict[str, Tensor]) -> None:
        marker = f"{EDITORS}.{adapter_name}."
        given = {key.partition(marker)[2] for key in weights}
        needed = [key.partition(marker)[2] for key in model.state_dict() if marker in key]
        _refuse_missing([key for key in needed if key not in given])


def _refuse_missing(missing: list[str]) -> None:
    if missing:
        raise UnsupportedError(
            f"the saved adapter is missing {len(missing)} weights, such as {missing[0]}"
        )


def _strip(lm: Any) -> None:
    setattr(lm, decoder_name(lm), decoder_of(lm).base_layer)
    for name in (*BOUND_METHODS, "peft_config"):
        vars(lm).pop(name, None)


def without_adapter(lm: PreTrainedModel) -> PreTrainedModel:
    """The bare backbone, sharing its weights with `lm`, which keeps its adapter."""
    bare = shallow_copy(lm)
    _strip(bare)
    return bare


def register_adapter() -> None:
    mapping.PEFT_TYPE_TO_CONFIG_MAPPING[PrismePeftType.PRISME] = PrismeAdapterConfig
    mapping.PEFT_TYPE_TO_TUNER_MAPPING[PrismePeftType.PRISME] = PrismeTuner
    mapping.PEFT_TYPE_TO_PREFIX_MAPPING[PrismePeftType.PRISME] = PrismeTuner.prefix
