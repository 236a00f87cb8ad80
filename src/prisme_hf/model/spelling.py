"""Which tokens spell the same word, whatever their case, their leading space and their pieces.

A word is known by a hash of its lower-case characters. The hash of two pieces follows from theirs,
so `Mar` + `ie` at the start of a line is the same word as ` Marie` in the middle of one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

PIECES = 4  # a longer word is known by its last so many

MASK = 2**30 - 1
_BASE = 0x2F0B4C47  # odd, so that no character drops out of a hash


class Spellings(NamedTuple):
    """The first rows of the table, which have an entry for each token id."""

    hash: Tensor  # of its characters in lower case
    power: Tensor  # of the hash's base, by which an earlier piece's hash is multiplied
    alone: Tensor  # its hash as a whole word
    joins_left: Tensor  # whether it can continue a word
    joins_right: Tensor  # whether a later token can continue it
    first_piece: Tensor  # the id with which its text starts when no space is before it


_PER_TOKEN = len(Spellings._fields)
TABLE_ROWS = _PER_TOKEN + 2  # the last two are all hashes `alone`, sorted, and their tokens' ids


class Words(NamedTuple):
    hashes: Tensor  # above 0
    pieces: Tensor  # how many tokens the word has so far, up to `PIECES`
    spellings: Tensor  # [..., 4]: the token, the same without a space, and two for the whole word


def spelling_table(tokenizer: Any) -> Tensor:
    """[TABLE_ROWS, vocabulary]."""
    # After a line break, since a tokenizer may drop or add the space that starts a text.
    anchor = tokenizer.encode("\n", add_special_tokens=False)
    start = len(tokenizer.decode(anchor))
    texts = tokenizer.batch_decode([[*anchor, token] for token in range(len(tokenizer))])
    texts = [text[start:] for text in texts]
    unspaced = tokenizer(["\n" + text.lstrip(" ") for text in texts], add_special_tokens=False)
    rows = []
    for token, (text, pieces) in enumerate(zip(texts, unspaced["input_ids"], strict=True)):
        word = text.removeprefix(" ")
        if not word.strip() or "\ufffd" in word:  # white space, or some of a character's bytes
            rows.append([0, 1, _hash(f"\0{token}"), False, False, token])
            continue
        lowered = word.lower()
        # The name `A` is not the article.
        alone = _hash(word if len(word) == 1 else lowered)
        power = pow(_BASE, len(lowered), MASK + 1)
        is_apart = pieces[: len(anchor)] == anchor and len(pieces) > len(anchor)
        first_piece = pieces[len(anchor)] if is_apart else token
        rows.append([_hash(lowered), power, alone, _joins(text[0]), _joins(text[-1]), first_piece])
    order = sorted(range(len(rows)), key=lambda token: (rows[token][2], texts[token][:1] != " "))
    index = [[rows[token][2] for token in order], order]
    return torch.tensor([*zip(*rows, strict=True), *index], dtype=torch.int32)


def words_of(table: Tensor, last_ids: Tensor, attention_mask: Tensor) -> Words:
    """Each token's word so far.

    `last_ids` and `attention_mask` are [..., PIECES]: a token, then those before it. A token that
    the table lacks is a word of its own.
    """
    ids = last_ids[..., :1]
    size = table.shape[1]
    if not size:
        return Words(ids[..., 0] + 1, torch.ones_like(ids[..., 0]), ids.expand(*ids.shape[:-1], 4))
    is_known = last_ids < size
    facts = table.index_select(1, last_ids.clamp(max=size - 1).flatten())[:_PER_TOKEN].long()
    facts = facts.view(_PER_TOKEN, *last_ids.shape) * (is_known & attention_mask)
    pieces = Spellings(*facts)
    is_joined = (pieces.joins_left[..., :-1] * pieces.joins_right[..., 1:]).cumprod(-1)
    # Masked before the sum, which ONNX Runtime takes in floating point.
    terms = (pieces.hash[..., 1:] * pieces.power[..., :-1].cumprod(-1) * is_joined) & MASK
    earlier = terms.sum(-1, keepdim=True)
    word = ((pieces.hash[..., :1] + earlier) & MASK).where(
        is_joined[..., :1] > 0, pieces.alone[..., :1]
    )
    word = word.where(is_known[..., :1], ids + MASK + 1)

    sorted_words, sorted_ids = table[-2], table[-1]
    places = torch.searchsorted(sorted_words, word.int()) + torch.arange(2, device=ids.device)
    places = places.clamp(max=size - 1)
    whole = sorted_ids[places].where(sorted_words[places] == word, ids)
    first_piece = pieces.first_piece[..., :1].where(is_known[..., :1], ids)
    return Words(word[..., 0] + 1, 1 + is_joined.sum(-1), torch.cat([ids, first_piece, whole], -1))


def _hash(text: str) -> int:
    value = 0
    for character in text:
        value = (value * _BASE + ord(character)) & MASK
    return value


def _joins(character: str) -> bool:
    """Scripts without case mostly have no spaces either, and a sentence is not a word."""
    return character.isdigit() or character.lower() != character.upper()
