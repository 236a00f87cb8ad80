"""The new tokens of one forward pass, as its caller described them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .cache import Share, Tokens, batch_index
from .errors import UnsupportedError
from .features import Features

_NO_LABEL = -100


class Call(NamedTuple):
    ids: Tensor
    hidden: Tensor
    features: Callable[[int], Features]  # given the number of taps
    mask: Any
    position_ids: Tensor | None
    logits_to_keep: int | Tensor
    is_generated: bool = False  # a step of `generate`: one token, which goes on with its text
    share: Share | None = None
    has_loss: Tensor | None = None  # [batch, positions], if there are labels

    def of_sequences(self, adapter: str, sequences: list[int]) -> "Call":
        """One adapter's part of a batch that several share."""
        own = batch_index(sequences)
        kept = self.logits_to_keep
        is_described = not self.is_generated  # a generated token needs no mask and no position ids
        position_ids = self._text_position_ids() if is_described else None
        return Call(
            self.ids[own],
            self.hidden[own],
            lambda taps: self.features(taps)[own],
            self._plain_mask()[own] if is_described and self.mask is not None else None,
            None if position_ids is None else position_ids.expand_as(self.ids)[own],
            kept[own] if isinstance(kept, Tensor) and kept.ndim == 2 else kept,
            self.is_generated,
            Share(adapter, sequences),
            None if self.has_loss is None else self.has_loss[own],
        )

    def tokens(self, taps: int) -> Tokens:
        hidden = self.hidden
        position_ids = self._text_position_ids()
        if self.mask is None:
            attention_mask = torch.ones(hidden.shape[:2], dtype=torch.bool, device=hidden.device)
        else:
            attention_mask = self._plain_mask()[:, -hidden.shape[1] :].to(hidden.device, torch.bool)
        starts = (
            torch.zeros_like(attention_mask)
            if position_ids is None
            else (position_ids == 0).expand_as(attention_mask)
        )
        ids = self.ids.to(hidden.device)
        return Tokens(ids, self.features(taps), attention_mask, starts.to(hidden.device))

    def is_decoding_step(self) -> bool:
        """One real token for each text, which goes on with it, and whose logits are wanted."""
        if self.ids.shape[1] != 1 or not isinstance(self.logits_to_keep, int):
            return False
        return self.is_generated or (  # which saves waiting for a GPU
            (self.mask is None or bool(self._plain_mask()[:, -1].all()))
            and (self.position_ids is None or bool(self.position_ids.all()))
        )

    def _text_position_ids(self) -> Tensor | None:
        """A multimodal model has further axes, for images."""
        position_ids = self.position_ids
        return (
            position_ids[0] if position_ids is not None and position_ids.ndim == 3 else position_ids
        )

    def _plain_mask(self) -> Tensor:
        if not isinstance(self.mask, Tensor) or self.mask.ndim != 2:
            raise UnsupportedError(
                "the editor cannot read a 4D attention mask: also pass token_mask, "
                "[batch, positions], and mark packed texts by position_ids that restart at 0"
            )
        return self.mask


def positions_with_loss(labels: Tensor | None, shift_labels: Tensor | None) -> Tensor | None:
    """As transformers' loss has it: a position predicts the next one's label."""
    if shift_labels is None and labels is not None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=_NO_LABEL)
    return None if shift_labels is None else shift_labels != _NO_LABEL


def wanted_positions(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """Indices into the flattened batch, in the shape that the logits will have."""
    grid = torch.arange(hidden.shape[0] * hidden.shape[1], device=hidden.device)
    grid = grid.view(hidden.shape[:2])
    if isinstance(logits_to_keep, int):
        return grid[:, -logits_to_keep:]
    if logits_to_keep.ndim == 1:
        return grid[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return grid[logits_to_keep]
    return grid.take_along_dim(logits_to_keep, 1)
