"""A frozen backbone spread over the ranks' devices, where one cannot hold it."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..errors import PrismeError
from ..model.backbone import decoder_of
from ..ranks import world


def load_sharded(name: str, dtype: str | None = None) -> PreTrainedModel:
    """Only the decoder's layers are sharded: the editor reads the head's rows directly."""
    if dtype in ("int8", "int4"):
        raise PrismeError(f"FSDP cannot shard {dtype} weights; use bfloat16, or launch without it")
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=dtype or "auto", use_safetensors=True)
    lm.requires_grad_(False)
    state = world()
    mesh = init_device_mesh(state.device.type, (state.num_processes,))
    for layers in decoder_of(lm).children():
        if isinstance(layers, nn.ModuleList):
            for layer in layers:
                # Each layer is a root of its own, and by default a root keeps its whole weights.
                fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    return lm.to(state.device)
