"""The prefix cache: what the backbone and the editors made of the openings of earlier prompts.

Openings are kept in blocks of tokens, so that prompts share whatever they have in common. Only
whole blocks are reused, so a client cannot find out another's prompt a token at a time.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch import Tensor
from transformers import PreTrainedModel

from ..model.memory import Memory
from ..model.thinking import Editor
from .padding import is_long

BLOCK_TOKENS = 32
DEFAULT_MEGABYTES = 1024
_LEAST_READ = 2  # tokens of a prompt; a single one would count as a generated token


@dataclass(frozen=True)
class Block:
    """Of one text. Each tensor has a batch of one."""

    layers: dict[int, tuple[Tensor, Tensor]]  # the backbone's keys and values
    states: Tensor  # its final states
    memories: dict[Editor, Memory]

    @cached_property
    def size(self) -> int:
        tensors = [self.states, *(tensor for pair in self.layers.values() for tensor in pair)]
        tensors += [part for memory in self.memories.values() for part in vars(memory).values()]
        return sum(tensor.nbytes for tensor in tensors)


def keys_of(lm: PreTrainedModel, ids: Sequence[int], scope: str = "") -> list[bytes]:
    """One for each of a prompt's blocks, which stands for all the tokens up to that block's end."""
    digest = hashlib.sha256(repr((scope, is_long(lm, len(ids)))).encode())
    keys = []
    for end in range(BLOCK_TOKENS, len(ids) - _LEAST_READ + 1, BLOCK_TOKENS):
        digest.update(array("q", ids[end - BLOCK_TOKENS : end]))
        keys.append(digest.digest())
    return keys


class PrefixCache:
    """For one backbone. Past its capacity, the least recently used blocks go."""

    def __init__(self, megabytes: float = DEFAULT_MEGABYTES) -> None:
        self.capacity = int(megabytes * 2**20)
        self.size = 0  # in bytes
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()
        self._wanted: set[bytes] | None = None

    @classmethod
    def for_prompts(cls, keys: Iterable[Sequence[bytes]]) -> Self:
        """Where all prompts are known, only the blocks that several of them have are kept."""
        cache = cls()
        counts = Counter(key for own in keys for key in own)
        cache._wanted = {key for key, count in counts.items() if count > 1}
        return cache

    def find(self, keys: Sequence[bytes], editors: Collection[Editor]) -> list[Block]:
        """A prompt's first blocks, as far as all these editors have read them."""
        found = []
        for key in keys:
            block = self._blocks.get(key)
            if block is None or not block.memories.keys() >= set(editors):
                break
            found.append(block)
        return found

    def keep(self, keys: Sequence[bytes], found: int, block_at: Callable[[int], Block]) -> None:
        """Add a prompt's blocks, as many as fit. The first `found` of them came from here."""
        kept = []
        own_size = 0
        for number, key in enumerate(keys):
            if self._wanted is not None and key not in self._wanted:
                break
            block = earlier = self._blocks.get(key)
            if block is None or number >= found:
                block = block_at(number)
                block.memories.update(earlier.memories if earlier else {})
            own_size += (size := block.size)
            if own_size > self.capacity:
                break
            self.size += size - (earlier.size if earlier else 0)
            self._blocks[key] = block
            kept.append(key)
        for key in reversed(kept):  # a block is of no use without those before it
            self._blocks.move_to_end(key)
        while self.size > self.capacity:
            self.size -= self._blocks.popitem(last=False)[1].size
