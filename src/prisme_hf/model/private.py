"""Every use of a private name of torch, transformers or PEFT. A test checks that each exists."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import GenerationMixin, UnbatchedClassifierFreeGuidanceLogitsProcessor
from transformers.utils import output_capturing

from .errors import UnsupportedError

Module = TypeVar("Module", bound=nn.Module)

EDITORS = "prisme_editors"  # the adapters' ModuleDict
_DIAL = ("budget", "router")


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place. Inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def set_attention(module: nn.Module, name: str) -> None:
    """Also for a module that is no model of its own, and so lacks the public method."""
    for part in module.modules():
        if config := getattr(part, "config", None):
            config._attn_implementation = name


def with_submodule(module: Module, name: str, replacement: Any) -> Module:
    """A shallow copy with one child swapped. The original is untouched, so threads can share it."""
    shell = copy.copy(module)
    shell._modules = {**module._modules, name: replacement}
    return shell


def has_hooks(module: Module) -> bool:
    """Accelerate's replace `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def with_own_hooks(module: Module) -> Module:
    """A shallow copy, on which a forward hook can be registered without touching the original."""
    shell = copy.copy(module)
    shell._forward_hooks = copy.copy(module._forward_hooks)
    return shell


class _CapturingHook:
    """The hook by which transformers records a layer's output, in a form that can be pickled."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        stand_in = nn.Identity()
        output_capturing.install_output_capuring_hook(stand_in, *arguments)
        (self.hook,) = stand_in._forward_hooks.values()

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.hook(module, inputs, output)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.arguments


def keep_picklable(lm: nn.Module) -> None:
    """Asked for hidden states, transformers would leave local functions in the model for good."""
    for module in lm.modules():
        if module is not lm and getattr(module, "_can_record_outputs", None):
            output_capturing.maybe_install_capturing_hooks(module)
        for number, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", None) == output_capturing.__name__:
                known = inspect.getclosurevars(hook).nonlocals
                arguments = (
                    known[name] for name in ("key", "index", "capture_initial_hidden_state")
                )
                module._forward_hooks[number] = _CapturingHook(*arguments)


def _get_candidate_generator(self: Any, *, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
    """An assistant model is handed generate's keywords, and a plain one would reject ours."""
    theirs = {key: value for key, value in model_kwargs.items() if key not in _DIAL}
    return GenerationMixin._get_candidate_generator(self, model_kwargs=theirs, **kwargs)


def _prepare_generation_config(self: Any, generation_config: Any, **kwargs: Any) -> Any:
    """A dial in the generation config would swallow the keyword, and then be ignored itself."""
    dial = {name: kwargs.pop(name) for name in _DIAL if name in kwargs}
    config, rest = GenerationMixin._prepare_generation_config(self, generation_config, **kwargs)
    for name in _DIAL:
        stored = vars(config).pop(name, getattr(self.generation_config, name, None))
        if (value := stored if dial.get(name) is None else dial[name]) is not None:
            rest[name] = value
    return config, rest


def _get_logits_processor(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Guidance makes a second forward pass of its own, without any of generate's keywords."""
    processors = GenerationMixin._get_logits_processor(self, *args, **kwargs)
    dial = {name: (kwargs.get("model_kwargs") or {}).get(name) for name in _DIAL}
    brought = kwargs.get("logits_processor") or ()  # the caller's own, which outlive this call
    for processor in processors:
        is_guidance = isinstance(processor, UnbatchedClassifierFreeGuidanceLogitsProcessor)
        if is_guidance and processor not in brought:
            processor.model = partial(self, **dial)
    return processors


def _expand_inputs_for_generation(
    self: Any, *, input_ids: Tensor, expand_size: int = 1, **kwargs: Any
) -> Any:
    """Beams and samples repeat each prompt, and so must repeat the name of its adapter."""
    self.prisme_repeat_names(len(input_ids), expand_size)
    stock = inspect.getattr_static(type(self), "_expand_inputs_for_generation")  # may be static
    return stock.__get__(self)(input_ids=input_ids, expand_size=expand_size, **kwargs)


def _replicate_for_data_parallel(self: Any) -> Any:
    """A replica copies the instance's attributes, whose methods are bound to the original."""
    replica = type(self)._replicate_for_data_parallel(self)
    self.prisme_bind_methods.func(replica)
    return replica


GENERATION_OVERRIDES: dict[str, Callable[..., Any]] = {
    "_get_candidate_generator": _get_candidate_generator,
    "_get_logits_processor": _get_logits_processor,
    "_prepare_generation_config": _prepare_generation_config,
}
ADAPTER_OVERRIDES: dict[str, Callable[..., Any]] = GENERATION_OVERRIDES | {
    "_expand_inputs_for_generation": _expand_inputs_for_generation,
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
}


class ModelHooks:
    """Ties transformers' private hooks to the public methods of `PrismeForCausalLM`."""

    # A pattern. Tables of whole numbers would be cast too, and lose their low digits.
    _keep_in_fp32_modules_strict = (r"editor\.(?!.+\.(?:answer_ids|spellings|steps)$)",)
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True  # the backbone decides
    _supports_attention_backend = True
    _get_candidate_generator = _get_candidate_generator
    _get_logits_processor = _get_logits_processor
    _prepare_generation_config = _prepare_generation_config

    def _init_weights(self, module: nn.Module) -> None:
        """The editor starts its own weights, and loading refuses a checkpoint that lacks any."""


class TunerHooks:
    """Ties PEFT's private hooks to the public methods of `PrismeTuner`."""

    target_name: Callable[[], str]
    naming_rows: Callable[..., Any]
    attach: Callable[..., None]
    detach: Callable[[], nn.Module]
    check_weights: Callable[..., None]
    model: nn.Module

    def _prepare_adapter_config(self, peft_config: Any, model_config: dict[str, Any]) -> Any:
        return peft_config

    def _check_target_module_exists(self, peft_config: Any, key: str) -> bool:
        return key == self.target_name()

    def _create_and_replace(self, peft_config: Any, adapter_name: str, *_: Any, **__: Any) -> None:
        self.attach(peft_config, adapter_name)

    def _enable_peft_forward_hooks(self, *_: Any, adapter_names: Any = None, **__: Any) -> Any:
        return self.naming_rows(adapter_names)

    def _check_merge_allowed(self) -> None:
        raise UnsupportedError(
            "a PRISME adapter cannot be merged: it is a loop that runs after the backbone, not a "
            "change to its weights. For a single checkpoint, use prisme_hf.from_adapter(model)"
        )

    def _unload_and_optionally_merge(self, merge: bool = True, **_: Any) -> nn.Module:
        if merge:
            self._check_merge_allowed()
        return self.detach()

    @classmethod
    def _remove_adapter_name_from_key(cls, key: str, adapter_name: str) -> str:
        # PEFT's own rule misses nested modules, and would leave their weights unloaded.
        return key.replace(f"{EDITORS}.{adapter_name}.", f"{EDITORS}.", 1)

    @classmethod
    def _remap_adapter_state_dict_for_load(
        cls, model: nn.Module, config: Any, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        remap = super()._remap_adapter_state_dict_for_load  # type: ignore[misc]
        weights = remap(
            model=model, config=config, adapter_name=adapter_name, state_dict=state_dict
        )
        cls.check_weights(model, adapter_name, weights)
        return weights


class LayerHooks:
    prisme_editors: Any
    owner: Any

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, **_: Any) -> None:
        """The editor follows the LM head; the decoder has no one weight to follow."""
        editor = self.prisme_editors[adapter_name]
        device = self.owner[0].get_output_embeddings().weight.device
        if not editor.is_centred.is_meta and device.type != "meta":
            editor.to(device)
