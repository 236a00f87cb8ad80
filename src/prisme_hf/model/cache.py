"""The editor's memory as one extra layer of a transformers cache."""

from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .editor import Editor
from .memory import Memory


class MemoryLayer(DynamicLayer):
    """Holds `Memory.keys` and `Memory.notes`, each as [batch, 1, positions, channels].

    It grows even inside a static cache: the editor runs outside the backbone's compiled graph, and
    a sliding-window cache could not say how long the text may become.
    """

    is_compileable = True


def remember(
    editor: Editor,
    cache: Cache | None,
    past_length: int,
    tokens: Tensor,
    hidden: Tensor,
    real: Tensor,
    starts: Tensor | None,
) -> Memory:
    """Note the new tokens, and return the memory of the whole text so far."""
    if cache is None:
        return editor.memorise(tokens, hidden, real, starts)
    if not cache.layers or not isinstance(cache.layers[-1], MemoryLayer):
        cache.layers.append(MemoryLayer())
    layer = cache.layers[-1]
    if layer.get_seq_length() != past_length:
        raise ValueError(
            f"this cache holds {past_length} tokens, but the editor has seen "
            f"{layer.get_seq_length()}: fill it with the PRISME model itself, at any budget"
        )
    earlier = layer.values[:, 0].to(hidden.device) if past_length else None
    new = editor.memorise(tokens, hidden, real, starts, earlier)
    keys, _ = cache.update(new.keys[:, None], new.notes[:, None, past_length:], len(cache) - 1)
    return new._replace(keys=keys[:, 0])
