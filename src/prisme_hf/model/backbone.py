"""Any causal LM, taken apart into decoder and head, with no code for any architecture."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutputWithPast

from .errors import UnsupportedError
from .placement import settle
from .private import with_submodule
from .versions import CACHE

_VOCABULARY_CHUNK = 8192


def decoder_name(lm: Any) -> str:
    """Llama 4's text model has the prefix of its multimodal parent, and its decoder is `model`."""
    prefix = getattr(lm, "base_model_prefix", "")
    return prefix if hasattr(lm, prefix) else "model"


def decoder_of(lm: PreTrainedModel) -> nn.Module:
    return getattr(lm, decoder_name(lm))


def head_weight_of(lm: PreTrainedModel) -> Tensor:
    """The LM head's matrix, [vocabulary, d]."""
    return lm.get_output_embeddings().weight


def shallow_copy(lm: PreTrainedModel) -> PreTrainedModel:
    """The same weights, in a model that can take an adapter without changing `lm`."""
    other = with_submodule(lm, decoder_name(lm), decoder_of(lm))
    other.generation_config = copy.deepcopy(lm.generation_config)
    return other


def final_state(lm: PreTrainedModel, decoded: Any) -> Tensor:
    """h, on the head's device, which under a device map need not be the last layer's."""
    return decoded.last_hidden_state.to(head_weight_of(lm).device)


def text_config(lm: PreTrainedModel) -> Any:
    """The language model's sizes, which a multimodal model keeps one level down."""
    return lm.config.get_text_config()


def context_length(lm: PreTrainedModel) -> int | None:
    config = text_config(lm)
    return getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))


def tokenizer_of(lm: PreTrainedModel, revision: str | None = None) -> Any:
    """The tokenizer stored with a model. One that was made in memory has none."""
    if not lm.name_or_path:
        return None
    with suppress(OSError, ValueError):
        tokenizer = AutoTokenizer.from_pretrained(lm.name_or_path, revision=revision)
        # For a folder without a tokenizer's files, transformers may build an empty one.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    warnings.warn(
        f"{lm.name_or_path} has no tokenizer, so the new editor links only equal tokens and not "
        "whole words; give it one with editor.learn_spellings(tokenizer)",
        stacklevel=2,
    )
    return None


class Decoded(BaseModelOutputWithPast):
    """A decoder's output, with None for the extras that some architectures pass along."""

    cross_attentions = router_logits = shared_kv_states = None
    image_outputs = audio_outputs = video_outputs = None


class _ReadyDecoder:
    """Stands in for a decoder whose output is known."""

    def __init__(self, decoded: Any) -> None:
        self.decoded = decoded

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self.decoded

    @property
    def decoder(self) -> "_ReadyDecoder":
        """OPT's head reaches one level deeper."""
        return self


@torch.compiler.disable  # it cannot trace a child that is not a module
def finish(lm: PreTrainedModel, decoded: Any, **kwargs: Any) -> Any:
    """Run the LM's own forward on a ready decoder output: its head, soft-cap, scale and loss."""
    shell = with_submodule(lm, decoder_name(lm), _ReadyDecoder(decoded))
    # Some heads read the input's length.
    inputs = {"inputs_embeds": decoded.last_hidden_state, "return_dict": True}
    return type(lm).forward(shell, **inputs | kwargs)


def logits_of(lm: PreTrainedModel, hidden: Tensor) -> Tensor:
    """[tokens, d] to [tokens, vocabulary]."""
    hidden = hidden.to(head_weight_of(lm).dtype)
    return finish(lm, Decoded(last_hidden_state=hidden[None])).logits[0]


@torch.no_grad()
def nearest_tokens(lm: PreTrainedModel, inputs_embeds: Tensor) -> Tensor:
    """The token whose input embedding is closest to each vector: exact for real embeddings."""
    embed = lm.get_input_embeddings()
    vectors = inputs_embeds.float()
    best = []
    for ids in torch.arange(embed.num_embeddings, device=vectors.device).split(_VOCABULARY_CHUNK):
        rows = embed(ids).float()  # through the module, since some scale their output
        best.append((2 * vectors @ rows.T - rows.square().sum(-1)).max(-1))
    chunk = torch.stack([closeness for closeness, _ in best]).argmax(0)
    within = torch.stack([index for _, index in best]).gather(0, chunk[None])[0]
    return chunk * _VOCABULARY_CHUNK + within


def require_supported(lm: PreTrainedModel) -> None:
    """Refuse, by name, a model that cannot be taken apart and put together to the same logits."""
    if reason := _obstacle(lm):
        raise UnsupportedError(f"PRISME does not support {type(lm).__name__}: {reason}")


@torch.no_grad()
def _obstacle(lm: PreTrainedModel) -> str | None:
    is_lm = isinstance(lm, PreTrainedModel) and lm.can_generate()
    if not is_lm or lm.config.is_encoder_decoder or lm.get_output_embeddings() is None:
        return "it is not a decoder-only transformers model with an LM head"
    if not hasattr(lm, decoder_name(lm)):
        return "it wraps another model; attach PRISME to the plain language model"
    if not any(isinstance(layer, DynamicLayer) for layer in DynamicCache(config=lm.config).layers):
        return "it has no attention layer, whose cache the editor's memory could keep step with"
    if head_weight_of(lm).shape[1] != text_config(lm).hidden_size:
        return "its LM head does not read the final hidden state directly"
    settle(lm)
    if lm.device.type == "meta":
        return None
    ids = torch.arange(1, 4, device=lm.device)[None]
    was_training = lm.training
    try:
        lm.eval()
        expected = type(lm).forward(lm, input_ids=ids).logits[0]
        decoded = decoder_of(lm)(input_ids=ids, use_cache=True)
        logits = logits_of(lm, decoded.last_hidden_state[0])
    except (AttributeError, IndexError, TypeError) as error:
        return f"its head cannot be run apart from its decoder ({error})"
    finally:
        lm.train(was_training)
    if getattr(decoded, CACHE, None) is None:
        return "it keeps no transformers cache"
    return None if torch.allclose(logits, expected, atol=1e-2) else "its head needs more than h"
