"""The frozen backbone's features: computed once, and kept on disk up to a cap."""

import hashlib
import logging
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from filelock import FileLock, Timeout
from huggingface_hub import constants
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..data.rows import TokenBatch, TokenRows
from ..model.features import Features, inner_layers
from ..model.placement import weights_of
from ..ranks import WAIT_SECONDS, in_lockstep, map_shared, world
from ..storage import FORMAT, replacing, sha256_json
from .teacher_forcing import batch_tokens, read_features

logger = logging.getLogger(__name__)

DEFAULT_CAP_GB = 20.0
SHARD_TOKENS = 2**14
_BACKBONE_DIGESTS: WeakKeyDictionary[nn.Module, tuple[object, str]] = WeakKeyDictionary()
_OPEN_STORES: WeakSet["StateStore"] = WeakSet()


def cache_folder() -> Path:
    """Where fits keep their states by default: with the other Hugging Face caches."""
    return Path(constants.HF_ASSETS_CACHE) / "prisme-hf" / "states"


def weights_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in weights_of(model):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _backbone_digest(lm: nn.Module) -> str:
    """The backbone is frozen, so it is hashed once for all stores, unless a weight is replaced."""
    state = [(weight.data_ptr(), weight.dtype) for weight in lm.parameters()]
    if _BACKBONE_DIGESTS.get(lm, (None,))[0] != state:
        _BACKBONE_DIGESTS[lm] = (state, weights_digest(lm))
    return _BACKBONE_DIGESTS[lm][1]


def gigabytes(tokens: int, taps: int, hidden_size: int) -> float:
    """Of stored states: each token has `taps` layers, in 16 bits."""
    return tokens * taps * hidden_size * 2 / 1e9


class StateStore:
    """The features of `rows`.

    Rows past the cap are recomputed when asked for.
    `cost` is the time that computing the stored ones took, whoever spent it.
    """

    def __init__(
        self, lm: PreTrainedModel, rows: TokenRows, folder: Path, cap_gb: float, taps: int
    ) -> None:
        self.lm = lm
        self.shape = (taps, lm.config.get_text_config().hidden_size)
        self.rows = rows
        self.dtype = torch.bfloat16 if lm.dtype == torch.bfloat16 else torch.float16
        ends = (rows.lengths - 1).cumsum()
        self.starts = ends - (rows.lengths - 1)
        room = 0 if in_lockstep() else cap_gb / gigabytes(1, *self.shape)
        self.stored_rows = int(np.searchsorted(ends, room, "right"))
        self.stored_gb = gigabytes(int(rows.lengths[: self.stored_rows].sum()), *self.shape)
        if cap_gb and self.stored_rows < len(rows):
            logger.warning(
                f"the states of {len(rows) - self.stored_rows:,} of {len(rows):,} rows lie past "
                "the disk cap, and will be recomputed"
            )
        # A shard is a run of rows; `shard_of` gives each stored row's.
        _, self.firsts, self.shard_of = np.unique(
            self.starts[: self.stored_rows] // SHARD_TOKENS, return_index=True, return_inverse=True
        )
        self.cost = {"seconds": 0.0, "core_seconds": 0.0}
        self.paths: list[Path] = []
        self.shards = self._open_shards(folder, cap_gb) if self.stored_rows else []

    def __getitem__(self, batch: TokenBatch) -> Features:
        """[batch, positions, taps, d], on the batch's device."""
        rows = batch.rows.tolist()
        if max(rows) >= self.stored_rows:
            return self._compute(batch)
        states = torch.zeros(*batch.mask.shape, *self.shape, dtype=self.dtype)
        for place, row in enumerate(rows):
            shard = self.shard_of[row]
            length = self.rows.lengths[row] - 1
            start = self.starts[row] - self.starts[self.firsts[shard]]
            states[place, :length] = self.shards[shard][start : start + length]
        return states.to(batch.mask.device)

    @torch.no_grad()
    def _compute(self, batch: TokenBatch) -> Features:
        limit = torch.finfo(self.dtype).max
        # Stored states are computed outside the training loop's autocast, so these must be too.
        with torch.autocast(self.lm.device.type, enabled=False):
            features = read_features(self.lm, batch, taps=self.shape[0])
        return features.clamp(-limit, limit).to(self.dtype)

    def _open_shards(self, folder: Path, cap_gb: float) -> list[Tensor]:
        backbone: list[object] = [_backbone_digest(self.lm), _architecture(self.lm)]
        backbone += inner_layers(self.lm, taps=self.shape[0])
        spans = zip(self.firsts, [*self.firsts[1:], self.stored_rows], strict=True)
        shards = [self.rows[first:end] for first, end in spans]
        names = (sha256_json([FORMAT, backbone, rows.digest()])[:32] for rows in shards)
        self.paths = paths = [folder / f"{name}.safetensors" for name in names]
        _OPEN_STORES.add(self)
        if folder == cache_folder():
            folder.mkdir(0o700, parents=True, exist_ok=True)  # states can give away their text
            _evict(folder, cap_gb - self.stored_gb)

        def ensure(number: int, wait_seconds: float) -> dict[str, str]:
            path = paths[number]
            with FileLock(path.with_suffix(".lock"), wait_seconds):
                return _metadata_if_intact(path) or self._write(shards[number], path)

        def unless_taken(number: int) -> dict[str, str] | None:
            with suppress(Timeout):
                return _metadata_if_intact(paths[number]) or ensure(number, 0)
            return None

        # Jobs that share the folder share the work: each comes back to what another had begun.
        first_pass = map_shared(unless_taken, range(len(shards)), "backbone states")
        for number, found in enumerate(first_pass):
            # Another rank's shard is missing here if the nodes do not share the folder.
            metadata = found if found and paths[number].exists() else ensure(number, WAIT_SECONDS)
            with suppress(PermissionError):
                paths[number].touch()  # so that eviction sees when it was last used
            self.cost["seconds"] += float(metadata["seconds"]) / world().num_processes
            self.cost["core_seconds"] += float(metadata["core_seconds"])
        return [load_file(path)["states"].view(-1, *self.shape) for path in paths]  # memory-mapped

    def _write(self, rows: TokenRows, path: Path) -> dict[str, str]:
        started = time.monotonic()
        started_on_cores = time.process_time()
        pieces: dict[int, Tensor] = {}
        for group in rows.by_length(batch_tokens(self.lm)):
            states = self._compute(rows.batch(group).to(self.lm.device)).cpu()
            pieces |= {row: states[at, : rows.lengths[row] - 1] for at, row in enumerate(group)}
        joined = torch.cat([pieces[row] for row in range(len(rows))])
        metadata = {
            "prisme_format": str(FORMAT),
            "sha256": _digest(joined),
            "seconds": str(time.monotonic() - started),
            "core_seconds": str(time.process_time() - started_on_cores),
        }
        with replacing(path) as scratch:
            save_file({"states": joined}, scratch, metadata)
        return metadata


def _evict(folder: Path, room_gb: float) -> None:
    """Delete the least recently used shards, until those that no open store reads fit the room."""
    in_use = {path for store in _OPEN_STORES for path in store.paths}
    shards = []
    for path in set(folder.glob("*.safetensors")) - in_use:
        with suppress(FileNotFoundError):  # another job may be evicting too
            status = path.stat()
            shards.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(shards, reverse=True):
        room_gb -= size / 1e9
        if room_gb < 0:
            with suppress(OSError):  # Windows deletes no file that another job has mapped
                path.unlink()
                path.with_suffix(".lock").unlink()


def _digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).numpy().data).hexdigest()


def _architecture(lm: PreTrainedModel) -> dict[str, str]:
    """Settings such as the rotary base change the states, and no weight shows them."""
    settings = lm.config.to_diff_dict()
    return {key: str(value) for key, value in settings.items() if key != "transformers_version"}


def _metadata_if_intact(path: Path) -> dict[str, str] | None:
    try:
        with safe_open(path, "pt") as stored:
            metadata = stored.metadata() or {}
            is_intact = metadata.get("sha256") == _digest(stored.get_tensor("states"))
    except (FileNotFoundError, SafetensorError):
        return None
    return metadata if is_intact else None
