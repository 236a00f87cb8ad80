"""The frozen backbone's final states: computed once, and kept on disk up to a cap."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.rows import Batch, TokenRows
from ..evaluation.forcing import BATCH_TOKENS, final_states
from ..ranks import in_lockstep, map_shared, share_size
from ..storage import FORMAT, replacing, sha256_json
from ..terminal import progress, say

DEFAULT_CAP_GB = 20.0
SHARD_TOKENS = 2**15


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class StateStore:
    """States of `rows`, in 16 bits. Rows past the cap are recomputed when asked for."""

    def __init__(self, lm: PreTrainedModel, rows: TokenRows, folder: Path, cap_gb: float) -> None:
        self.lm, self.rows = lm, rows
        self.dtype = torch.bfloat16 if lm.dtype == torch.bfloat16 else torch.float16
        ends = (rows.lengths - 1).cumsum()
        self.starts = ends - (rows.lengths - 1)
        room = 0 if in_lockstep() else cap_gb * 1e9 // (2 * lm.config.hidden_size)
        self.stored_rows = int(np.searchsorted(ends, room, "right"))
        self.stored_gb = 2e-9 * lm.config.hidden_size * int(rows.lengths[: self.stored_rows].sum())
        if self.stored_rows < len(rows):
            say(
                f"the states of {len(rows) - self.stored_rows:,} of {len(rows):,} rows lie past "
                "the disk cap, and will be recomputed"
            )
        # A shard is a run of rows; `shard_of` gives each stored row's.
        _, self.firsts, self.shard_of = np.unique(
            self.starts[: self.stored_rows] // SHARD_TOKENS, return_index=True, return_inverse=True
        )
        self.shards = self._open_shards(folder) if self.stored_rows else []

    def __getitem__(self, batch: Batch) -> Tensor:
        """[batch, positions, d], on the batch's device."""
        rows = batch.rows.tolist()
        if max(rows) >= self.stored_rows:
            return self._compute(batch)
        states = torch.zeros(*batch.mask.shape, self.lm.config.hidden_size, dtype=self.dtype)
        for place, row in enumerate(rows):
            shard, length = self.shard_of[row], self.rows.lengths[row] - 1
            start = self.starts[row] - self.starts[self.firsts[shard]]
            states[place, :length] = self.shards[shard][start : start + length]
        return states.to(batch.mask.device, non_blocking=True)

    @torch.no_grad()
    def _compute(self, batch: Batch) -> Tensor:
        limit = torch.finfo(self.dtype).max
        return final_states(self.lm, batch).clamp(-limit, limit).to(self.dtype)

    def _open_shards(self, folder: Path) -> list[Tensor]:
        backbone = [weights_digest(self.lm), _architecture(self.lm)]
        spans = zip(self.firsts, [*self.firsts[1:], self.stored_rows], strict=True)
        shards = [self.rows[first:end] for first, end in spans]
        names = (sha256_json([FORMAT, backbone, rows.digest()])[:32] for rows in shards)
        paths = [folder / f"{name}.safetensors" for name in names]
        with progress("backbone states", share_size(len(shards))) as advance:

            def ensure(number: int) -> None:
                if not _is_whole(paths[number]):
                    self._write(shards[number], paths[number])
                advance("")

            map_shared(ensure, range(len(shards)))
        return [load_file(path)["states"] for path in paths]  # memory-mapped

    def _write(self, rows: TokenRows, path: Path) -> None:
        pieces: dict[int, Tensor] = {}
        for group in rows.by_length(BATCH_TOKENS):
            states = self._compute(rows.batch(group).to(self.lm.device)).cpu()
            pieces |= {row: states[at, : rows.lengths[row] - 1] for at, row in enumerate(group)}
        joined = torch.cat([pieces[row] for row in range(len(rows))])
        with replacing(path) as scratch:
            save_file({"states": joined}, scratch, {"prisme_format": str(FORMAT)})


def _architecture(lm: PreTrainedModel) -> dict[str, str]:
    """Settings such as the rotary base change the states, and no weight shows them."""
    settings = lm.config.to_diff_dict()
    return {key: str(value) for key, value in settings.items() if key != "transformers_version"}


def _is_whole(path: Path) -> bool:
    try:
        return "states" in load_file(path)
    except (FileNotFoundError, SafetensorError):
        return False
