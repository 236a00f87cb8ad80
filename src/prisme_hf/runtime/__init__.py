"""Inference on a CPU by ONNX Runtime, from graphs that are traced from the PyTorch modules.

Importing this package makes editors think through a graph wherever one can stand in for them.
"""

from ..model.cache import EditorCache
from .editor import GraphMemory

# Set from here, so that a checkpoint's own copy of `model/` does not need ONNX Runtime.
EditorCache.graph_memory = GraphMemory
