"""The answers that a model is held to: a closed set of labels, or the spans of each prompt.

Either is a function from the tokens of an answer so far to the tokens that may follow them.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..data.prompting import ONE_LINE, Prompting
from ..data.rows import common_prefix
from ..data.sentences import units
from .decoding import AllowedTokens, label_trie

_BARRIER = b"\0"  # stands in a prompt for what no span may hold, such as a special token
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_VOCABULARIES: WeakKeyDictionary[PreTrainedTokenizerBase, "_Vocabulary"] = WeakKeyDictionary()


@dataclass(frozen=True)
class AnswerSpace:
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting

    def for_prompt(self, prompt_ids: Sequence[int]) -> AllowedTokens | None:
        """None if any text may be the answer."""
        return _Spans(self, prompt_ids) if self.prompting.spans else self.listed or None

    @cached_property
    def listed(self) -> dict[tuple[int, ...], list[int]]:
        """The labels, or the answers that are allowed beside spans."""
        answers = self.prompting.labels or self.prompting.other_answers
        return label_trie(self.prompting.encode_answers(self.tokenizer, answers))

    @cached_property
    def opening(self) -> list[int]:
        """What a chat template writes before every answer, such as an empty thought."""
        if not self.prompting.answer_marker:
            return []
        return common_prefix(self.prompting.encode_answers(self.tokenizer, ["a", "b"]))

    @cached_property
    def vocabulary(self) -> "_Vocabulary":
        if self.tokenizer not in _VOCABULARIES:
            _VOCABULARIES[self.tokenizer] = _Vocabulary(self.tokenizer)
        return _VOCABULARIES[self.tokenizer]


class _Vocabulary:
    """Tokens as bytes, since a span's tokens in an answer are often not those in its prompt."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pieces = _pieces(tokenizer)
        # Every start of a piece is a key, so that a search can stop at the first miss.
        by_piece: dict[bytes, list[int]] = defaultdict(list)
        for token, piece in enumerate(self.pieces):
            if piece and _BARRIER not in piece:
                by_piece[piece].append(token)
        starts = {piece[:end] for piece in by_piece for end in range(1, len(piece))}
        self._by_piece: dict[bytes, list[int]] = {start: [] for start in starts} | by_piece

    def spelled(self, ids: Sequence[int]) -> bytes:
        return b"".join(self.pieces[t] if t < len(self.pieces) else _BARRIER for t in ids)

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
            return _BARRIER
        if "\ufffd" in texts[token]:  # part of a character, which only the token's name spells
            name = tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(byte[1])
            if byte_of.keys() >= set(name):
                return bytes(byte_of[character] for character in name)
        return texts[token].removeprefix(opening).encode()

    return list(map(piece, ids))


class _Spans:
    """One prompt's spans, after an optional space, and the other answers that training had."""

    def __init__(self, space: AnswerSpace, prompt_ids: Sequence[int]) -> None:
        self._space = space
        self._prompt_ids = prompt_ids

    def __getitem__(self, written: tuple[int, ...]) -> list[int]:
        space = self._space
        if len(written) < len(space.opening):
            return [space.opening[len(written)]]
        stop = space.prompting.stop_token_ids[0]
        text, starts, ends = self._prompt
        said = space.vocabulary.spelled(written[len(space.opening) :])
        span = said.removeprefix(b" ")
        allowed = set(space.listed.get(written, ()))
        for at in (start + len(span) for start in starts if text.startswith(span, start)):
            allowed.update(space.vocabulary.tokens_at(text, at))
            if not said:
                allowed.update(space.vocabulary.tokens_at(text, at, before=b" "))
            if span and at in ends:
                allowed.add(stop)
        return sorted(allowed) or [stop]

    @cached_property
    def _prompt(self) -> tuple[bytes, list[int], set[int]]:
        """Its bytes, and the offsets in them at which a span may start and may end."""
        prompting = self._space.prompting
        raw = self._space.vocabulary.spelled(self._prompt_ids)
        raw = raw.removesuffix(prompting.separator.encode())
        if prompting.answer_pattern == ONE_LINE:
            raw = raw.replace(b"\n", _BARRIER)
        text = raw.decode(errors="surrogateescape")
        starts = []
        ends = set()
        character = offset = 0
        for start, end in units(text):
            starts.append(offset + len(text[character:start].encode(errors="surrogateescape")))
            offset = starts[-1] + len(text[start:end].encode(errors="surrogateescape"))
            ends.add(offset)
            character = end
        return raw, starts, ends
