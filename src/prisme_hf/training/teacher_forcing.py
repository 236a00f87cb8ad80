"""Teacher forcing: the editor and the head on known text, without ever holding all logits."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..cpu_attention import quick_pass
from ..data.rows import TokenBatch
from ..model.backbone import decoder_of, final_state, head_weight_of, logits_of, text_config
from ..model.features import Features, features_of, layers_for
from ..model.memory import Memory
from ..model.thinking import Editor
from ..model.workspace import Workspace
from ..products import quick_products
from .sampled_softmax import SampledHead

LOGITS_AT_ONCE = 2**23  # 32 MiB in float32
_GPU_FACTOR = 16  # a GPU needs larger pieces to be kept busy


def batch_tokens(lm: PreTrainedModel) -> int:
    """For one pass. A CPU gains nothing from more, and smaller batches need less padding."""
    return 1024 if lm.device.type == "cpu" and text_config(lm).hidden_size >= 512 else 4096


def tokens_at_once(lm: PreTrainedModel) -> int:
    head = head_weight_of(lm)
    return max(1, LOGITS_AT_ONCE * (_GPU_FACTOR if head.is_cuda else 1) // len(head))


def final_states(lm: PreTrainedModel, batch: TokenBatch) -> Tensor:
    """[batch, positions, d]. Padding is on the right, where a causal model needs no mask."""
    return final_state(lm, decoder_of(lm)(input_ids=batch.input_ids, use_cache=False))


def read_features(lm: PreTrainedModel, batch: TokenBatch, taps: int) -> Features:
    """[batch, positions, taps, d]."""
    layers = layers_for(lm, [taps])
    with quick_pass(lm, batch.input_ids):
        decoded = decoder_of(lm)(
            input_ids=batch.input_ids, use_cache=False, output_hidden_states=layers
        )
    return features_of(lm, decoded, taps)


def encode_tokens(
    lm: PreTrainedModel,
    editor: Editor,
    batch: TokenBatch,
    features: Features,
    kept: Tensor | None = None,
) -> Memory:
    head_weight = head_weight_of(lm)
    return editor.encode_tokens(head_weight, batch.input_ids, features, batch.mask, kept=kept)


def scored_places(batch: TokenBatch, features: Features) -> tuple[Tensor, Tensor, Tensor]:
    """The scored tokens' sequences, their positions, and h at each."""
    sequences, positions = batch.scored.nonzero().unbind(1)
    return sequences, positions, features[sequences, positions, -1].float()


def scored_workspaces(
    lm: PreTrainedModel,
    editor: Editor,
    batch: TokenBatch,
    features: Features,
    most: int | None = None,
) -> tuple[Memory, Iterator[Workspace]]:
    """Empty workspaces for the scored tokens, in chunks whose attention and logits both fit."""
    memory = encode_tokens(lm, editor, batch, features)
    places = scored_places(batch, features)
    return memory, editor.in_chunks(memory, *places, most or tokens_at_once(lm))


@torch.no_grad()
def score_tokens(
    lm: PreTrainedModel, hidden: Tensor, targets: Tensor, head: SampledHead | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether greedy decoding would get it right."""
    if head:
        lm = head.lm
        targets = head.places(targets)
    losses = []
    right = []
    size = tokens_at_once(lm)
    for states, wanted in zip(hidden.split(size), targets.split(size), strict=True):
        with quick_products(len(states)):
            logits = logits_of(lm, states).float()
        right.append(logits.argmax(-1) == wanted)
        logits = logits + head.log_weights if head else logits
        losses.append(F.cross_entropy(logits, wanted, reduction="none"))
    return torch.cat(losses), torch.cat(right)


def weighted_loss(
    lm: PreTrainedModel,
    hidden: Tensor,
    targets: Tensor,
    weights: Tensor,
    head: SampledHead | None = None,
) -> Tensor:
    """The weighted sum of the tokens' losses, for training."""
    if head:
        lm = head.lm
        targets = head.places(targets)

    def loss_of(states: Tensor, wanted: Tensor, weight: Tensor) -> Tensor:
        logits = head.logits(states) if head else logits_of(lm, states).float()
        return (F.cross_entropy(logits, wanted, reduction="none") * weight).sum()

    size = tokens_at_once(lm)
    chunks = zip(hidden.split(size), targets.split(size), weights.split(size), strict=True)
    if len(hidden) <= size:
        return loss_of(hidden, targets, weights)
    if head_weight_of(lm).requires_grad:  # logits are made again for its gradient
        return torch.stack([checkpoint(loss_of, *c, use_reentrant=False) for c in chunks]).sum()
    # A frozen head needs no gradient: take each chunk's at once, and let its logits go.
    losses = []
    gradients = []
    for chunk, *rest in chunks:
        states = chunk.detach().requires_grad_()
        loss = loss_of(states, *rest)
        gradients += torch.autograd.grad(loss, states)
        losses.append(loss.detach())
    carrier = (hidden * torch.cat(gradients)).sum()
    return torch.stack(losses).sum() + (carrier - carrier.detach())
