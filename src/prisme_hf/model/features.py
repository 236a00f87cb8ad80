"""All that the editor reads of the backbone: a few layers' states, with no code for any one model.

`Features` is [..., taps, d]. The taps are evenly spaced, and the last is h, which the head reads.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .backbone import final_state, text_config
from .versions import SELECTS_LAYERS

Features: TypeAlias = Tensor


def inner_layers(lm: PreTrainedModel, taps: int) -> list[int]:
    """Indices into `hidden_states`, of all taps but the last. Index 0 is the embeddings."""
    depth = text_config(lm).num_hidden_layers
    return [depth * tap // taps for tap in range(1, taps)]


def layers_for(lm: PreTrainedModel, taps: Iterable[int]) -> list[int] | bool | None:
    """The `output_hidden_states` that serves editors with these numbers of taps."""
    layers = sorted({layer for count in taps for layer in inner_layers(lm, count)})
    return (layers if SELECTS_LAYERS else True) if layers else None


def features_of(lm: PreTrainedModel, decoded: Any, taps: int) -> Features:
    """From the output of a decoder that was asked for `layers_for` these taps."""
    final = final_state(lm, decoded)
    inner = [decoded.hidden_states[layer].to(final) for layer in inner_layers(lm, taps)]
    # Some models carry several residual streams, before the batch's dimension or after the text's.
    inner = [states[0] if states.shape[1:] == final.shape else states for states in inner]
    inner = [states.mean(2) if states.ndim > final.ndim else states for states in inner]
    return torch.stack([*inner, final], -2)
