"""Token rows, and the padded batches cut from them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def common_prefix(rows: Iterable[Sequence[int]]) -> list[int]:
    by_position = zip(*rows, strict=False)
    return [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, by_position)]


@dataclass(frozen=True)
class TokenRows:
    """Rows of token ids, as spans of one flat array, which may be memory-mapped."""

    ids: NDArray[np.integer]
    starts: Indices
    lengths: Indices
    # The tokens from here on are the answer. In plain text, that is all but the first.
    prompt_lengths: Indices

    @classmethod
    def from_pairs(cls, pairs: Sequence[tuple[list[int], list[int]]]) -> "TokenRows":
        """From (prompt ids, answer ids)."""
        lengths = np.array([len(prompt) + len(answer) for prompt, answer in pairs], np.int64)
        ids = np.fromiter(chain.from_iterable(chain.from_iterable(pairs)), np.int32)
        prompt_lengths = np.array([max(1, len(prompt)) for prompt, _ in pairs], np.int64)
        return cls(ids, lengths.cumsum() - lengths, lengths, prompt_lengths)

    @classmethod
    def windows(
        cls, ids: NDArray[np.integer], length: int, scored: int | None = None
    ) -> "TokenRows":
        """A token stream cut into rows that read `length` tokens; the last `scored` ones count."""
        starts = np.arange(0, len(ids) - length, length, dtype=np.int64)
        unscored = length + 1 - min(length, scored or length)
        return cls(ids, starts, np.full_like(starts, length + 1), np.full_like(starts, unscored))

    @property
    def answer_lengths(self) -> Indices:
        return self.lengths - self.prompt_lengths

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: slice | Indices) -> "TokenRows":
        return TokenRows(self.ids, self.starts[rows], self.lengths[rows], self.prompt_lengths[rows])

    def __add__(self, other: "TokenRows") -> "TokenRows":
        both = (self, other)
        return self.from_pairs([rows.pair(row) for rows in both for row in range(len(rows))])

    def row(self, index: int) -> NDArray[np.integer]:
        return self.ids[self.starts[index] : self.starts[index] + self.lengths[index]]

    def pair(self, index: int) -> tuple[list[int], list[int]]:
        """A row's prompt and answer."""
        ids = self.row(index).tolist()
        return ids[: self.prompt_lengths[index]], ids[self.prompt_lengths[index] :]

    def prompts(self) -> list[list[int]]:
        return [self.pair(row)[0] for row in range(len(self))]

    def answers(self) -> list[list[int]]:
        return [self.pair(row)[1] for row in range(len(self))]

    def digest(self) -> str:
        """A hash of the rows' token ids."""
        digest = hashlib.sha256(self.lengths.tobytes())
        for index in range(len(self)):
            digest.update(self.row(index).astype(np.int32).tobytes())
        return digest.hexdigest()

    def by_length(self, max_tokens: int, ranks: int = 1) -> list[Indices]:
        """All rows in groups of similar length, with `max_tokens` for each rank once padded.

        Every group but the last has as many rows for one rank as for another, so that none waits.
        """
        order = np.argsort(-self.lengths, kind="stable")
        groups = []
        while len(order):
            size = ranks * max(1, max_tokens // int(self.lengths[order[0]]))
            groups.append(order[:size])
            order = order[size:]
        return groups

    def sample(self, tokens: int, max_tokens: int) -> list[Indices]:
        """Random rows of about `tokens` in all, always the same ones, in groups by length."""
        order = np.random.default_rng(0).permutation(len(self))
        chosen = order[: 1 + np.searchsorted(self.lengths[order].cumsum(), tokens)]
        return [chosen[group] for group in self[chosen].by_length(max_tokens)]

    def batch(self, rows: Indices) -> "TokenBatch":
        lengths = self.lengths[rows, None] - 1  # the last token is a target only
        columns = np.arange(lengths.max() + 1)
        tokens = self.ids[self.starts[rows, None] + np.minimum(columns, lengths)].astype(np.int64)
        mask = columns[:-1] < lengths
        answers = mask & (columns[:-1] >= self.prompt_lengths[rows, None] - 1)
        arrays: Iterable[NDArray[np.generic]] = (rows, tokens[:, :-1], tokens[:, 1:], mask, answers)
        return TokenBatch(*(torch.from_numpy(np.ascontiguousarray(array)) for array in arrays))


@dataclass(frozen=True)
class TokenBatch:
    """Right-padded rows. All but `rows` are [batch, positions]."""

    rows: Tensor
    input_ids: Tensor
    targets: Tensor  # the next token
    mask: Tensor
    scored: Tensor  # the positions whose prediction counts

    def to(self, device: torch.device) -> "TokenBatch":
        return TokenBatch(*(tensor.to(device) for tensor in vars(self).values()))
