"""What all graphs have in common when they run."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

# Inputs of an editor's graph, since calibration gives each adapter its own.
ROUTER_SETTINGS = {"value_lambda": np.float32, "value_kappa": np.float32, "route_seed": np.int64}

LEAST_POSITIONS = 16  # of the memory that such a graph takes; a shorter text is padded

# These fusions were measured to cost time.
_SLOWER = {"SkipLayerNormFusion", "GatherSliceToSplitFusion"}

Arrays = dict[str, NDArray[Any]]


def arrays_of(module: nn.Module) -> Arrays:
    """Its parameters and buffers, in the module's own memory."""
    tensors = chain(module.named_parameters(remove_duplicate=False), module.named_buffers())
    return {name: tensor.numpy(force=True) for name, tensor in tensors}


def session_of(graph: bytes, threads: int = 1, options: Any = None) -> Any:
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # PyTorch runs next
    return onnxruntime.InferenceSession(
        graph, options, ["CPUExecutionProvider"], disabled_optimizers=_SLOWER
    )


def reason_of(error: BaseException) -> str:
    """In one line. The exporter's own errors only wrap the one that matters."""
    return reason_of(error.__cause__) if error.__cause__ else str(error).strip().partition("\n")[0]


def is_plain_inference() -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
