"""A frozen backbone spread over the ranks' devices, where one cannot hold it."""

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..model.backbone import decoder_of
from ..ranks import world


def load_sharded(name: str) -> PreTrainedModel:
    """Only the decoder's layers are sharded: the editor reads the head's rows directly."""
    lm = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    state = world()
    mesh = init_device_mesh(state.device.type, (state.num_processes,))
    for layers in decoder_of(lm).children():
        if isinstance(layers, nn.ModuleList):
            for layer in layers:
                fully_shard(layer, mesh=mesh)
    return lm.to(state.device)
