"""Backbones whose weights are not simply at hand: spread over devices, offloaded or packed."""

from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import is_accelerate_available

if is_accelerate_available():  # a Hub checkpoint loads without it, and then has no device map
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
    from accelerate.utils import align_module_device


def weights_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its state dict, with offloaded weights fetched one at a time."""
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            with align_module_device(owner):
                tensor = getattr(owner, leaf).detach().clone()
        yield name, tensor


def settle(lm: PreTrainedModel) -> None:
    """Before its first forward. Weights then stay where they are, and as they are."""
    keep_head_at_hand(lm)
    for module in lm.modules():
        # On some CPUs bitsandbytes repacks a 4-bit layer at its first use without gradients. That
        # rounds its scales, fails on some shapes, and leaves a LoRA no gradient through the layer.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def keep_head_at_hand(lm: PreTrainedModel) -> None:
    """Put the embeddings and the LM head where the input arrives, for good.

    The editor reads the head's rows between calls of the head, when an offloaded one has none.
    """
    if len(set(getattr(lm, "hf_device_map", {}).values())) < 2:
        return
    embeddings = lm.get_input_embeddings()
    head = lm.get_output_embeddings()
    with align_module_device(embeddings):
        device = embeddings.weight.device
    for module in (embeddings, head):
        if module.weight.device == device:
            continue
        weights = {name: weight.to(device) for name, weight in weights_of(module)}
        remove_hook_from_module(module)
        module.load_state_dict(weights, assign=True)
        add_hook_to_module(module, AlignDevicesHook(device))
        if lm.config.get_text_config().tie_word_embeddings and module is head:
            head.weight = embeddings.weight
