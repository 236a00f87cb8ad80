"""Tokens as bytes, since a span's tokens in an answer are often not those in its prompt."""

import re
from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

BARRIER = b"\0"  # stands in a prompt for what no span may hold, such as a special token
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN: WeakKeyDictionary[PreTrainedTokenizerBase, "Vocabulary"] = WeakKeyDictionary()


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pieces = _pieces(tokenizer)
        # Every start of a piece is a key, so that a search can stop at the first miss.
        by_piece: dict[bytes, list[int]] = defaultdict(list)
        for token, piece in enumerate(self.pieces):
            if piece and BARRIER not in piece:
                by_piece[piece].append(token)
        starts = {piece[:end] for piece in by_piece for end in range(1, len(piece))}
        self._by_piece: dict[bytes, list[int]] = {start: [] for start in starts} | by_piece

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> "Vocabulary":
        if tokenizer not in _KNOWN:
            _KNOWN[tokenizer] = cls(tokenizer)
        return _KNOWN[tokenizer]

    def spelled(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.pieces[t] if t < len(self.pieces) else BARRIER for t in ids)

    def tokens_at(self, text: bytes, at: int, before: bytes = b"") -> list[int]:
        """Those that spell `before` and then some of `text` from `at` on."""
        found = list(self._by_piece.get(before, ()))
        for end in range(at + 1, len(text) + 1):
            if (tokens := self._by_piece.get(before + text[at:end])) is None:
                break
            found += tokens
        return found


def _pieces(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """What each token adds to a text. At a text's start, some tokenizers would drop its space."""
    anchor = tokenizer("a", add_special_tokens=False).input_ids
    ids = range(len(tokenizer))
    opening, *texts = tokenizer.batch_decode(
        [anchor, *([*anchor, token] for token in ids)], clean_up_tokenization_spaces=False
    )
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    special.update(tokenizer.all_special_ids)

    def piece(token: int) -> bytes:
        if token in special:
            return BARRIER
        if "\ufffd" in texts[token]:  # part of a character, which only the token's name spells
            name = tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if byte_of.keys() >= set(name):
                return bytes(byte_of[character] for character in name)
        return texts[token].removeprefix(opening).encode()

    return list(map(piece, ids))
