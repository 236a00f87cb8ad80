"""The principal components of stored states: all that the marks read of them, and far smaller."""

import numpy as np
import torch
from torch import Tensor

from ..data.rows import TokenBatch
from ..model.reader import Reader
from .states import StateStore

_MOST_TOKENS = 2**18  # whose components are kept; 64 MB at the default size


class Components:
    """Those of a store's first rows are computed when first asked for, and then kept."""

    def __init__(self, reader: Reader, store: StateStore) -> None:
        self.reader = reader
        self.store = store
        ends = store.starts + store.rows.lengths - 1
        self.kept_rows = min(store.stored_rows, int(np.searchsorted(ends, _MOST_TOKENS, "right")))
        self.is_known = np.zeros(len(store.rows), bool)
        # One block, since a small tensor for each row would pin the batches' freed memory.
        tokens = min(int(ends[-1]), _MOST_TOKENS)
        self.kept = torch.empty(tokens, len(reader.principal_axes), dtype=torch.half)

    @torch.no_grad()
    def __getitem__(self, batch: TokenBatch) -> Tensor:
        """[batch, positions, code size], on the batch's device."""
        rows = batch.rows.cpu().numpy()
        mask = batch.mask.cpu()
        at = torch.from_numpy(self.store.starts[rows, None]) + torch.arange(mask.shape[1])
        if self.is_known[rows].all():
            return self.kept[at.where(mask, at[:, :1])].to(batch.mask.device).float()
        features = self.reader.standardised(self.store[batch])
        components = self.reader.principal_components(features).half()
        self.is_known[rows] = is_kept = rows < self.kept_rows
        mask = mask & torch.from_numpy(is_kept[:, None])
        self.kept[at[mask]] = components.cpu()[mask]
        return components.float()
