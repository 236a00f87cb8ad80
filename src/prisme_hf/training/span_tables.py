"""Filling a `SpanProbe`'s tables, from a task's tokenizer and its training rows."""

from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..data.rows import TokenRows, common_prefix
from ..data.vocabulary import BARRIER, Vocabulary
from ..model.reader import Reader
from ..model.span_probe import ANY_TOKEN, CUE_TOKENS, CUES, SpanProbe
from ..tasks.answers import AnswerSpace

_FULL_STOPS = (b".", b"?", b"!")
_SENTENCE_ENDS = tuple(sign.encode() for sign in "\n。！？")  # noqa: RUF001
_QUESTION_MARKS = tuple(sign.encode() for sign in "?？؟")  # noqa: RUF001
_SAMPLE = 4000  # rows
_RARE_ROWS = 2  # a token in so few is as rare as one in none, which no training row can have


@torch.no_grad()
def fill_tables(
    probe: SpanProbe, space: AnswerSpace, rows: TokenRows, reader: Reader, head_weight: Tensor
) -> None:
    rows = rows[:_SAMPLE]
    vocabulary = space.vocabulary
    answers = [vocabulary.spelled(answer[len(space.opening) :]) for answer in rows.answers()]
    is_spaced = 2 * sum(answer.startswith(b" ") for answer in answers) > len(answers)
    probe.facts.copy_(_facts(vocabulary, b" " if is_spaced else b""))

    prompts = rows.prompts()
    counts = np.bincount(np.concatenate([np.unique(p) for p in prompts]), None, len(probe.rarity))
    commonness = np.log(counts[: len(probe.rarity)].clip(_RARE_ROWS) / _RARE_ROWS)
    probe.rarity.copy_(torch.from_numpy(1 - commonness / max(1, commonness.max())))

    backwards = [(prompt + space.opening)[::-1] for prompt in prompts]
    shared = common_prefix(backwards)[:CUE_TOKENS]
    probe.ending_length.fill_(max(1, len(shared)))
    size = _cue_length(np.concatenate(backwards), shared)
    cues = [cue for cue, _ in Counter(tuple(each[:size]) for each in backwards).most_common(CUES)]
    probe.cues.fill_(ANY_TOKEN)
    probe.cues[:, :size] = torch.tensor(cues + cues[:1] * (CUES - len(cues)))

    listed = [space.prompting.stop_token_ids[0], *(answer[0] for answer in space.other_answers)]
    ids = torch.tensor(listed, device=probe.listed_ids.device)
    probe.listed_ids.fill_(-1)
    probe.listed_ids[: len(ids)] = ids
    probe.listed_keys[: len(ids)] = reader.keys(head_weight, ids)


def _cue_length(ids: NDArray[np.integer], ending: list[int]) -> int:
    """The fewest tokens of the shared `ending` that are as telling as all. Both run backwards.

    A longer cue would miss a new prompt that ends otherwise, such as with no question mark.
    """
    places = np.arange(len(ids) - len(ending))
    counts = []
    for offset, token in enumerate(ending):
        places = places[ids[places + offset] == token]
        counts.append(len(places))
    return next((size for size, count in enumerate(counts, 1) if count <= 1.02 * counts[-1]), 1)


def _facts(vocabulary: Vocabulary, space: bytes) -> Tensor:
    """`TokenFacts`, as [facts, vocabulary]. Answers start with `space`."""
    by_byte = np.random.default_rng(0).integers(1, 2**22, 256).tolist()
    facts = []
    for token, piece in enumerate(vocabulary.pieces):
        text = b"" if piece == BARRIER else b"".join(piece.split())
        openings = vocabulary.tokens_at(piece.lstrip(), 0, before=space)
        facts.append(
            (
                sum(by_byte[byte] for byte in text) % 2**31,
                openings[-1] if openings else token,  # the longest
                piece.startswith(b" "),
                any(sign in piece for sign in _FULL_STOPS),
                any(sign in piece for sign in _SENTENCE_ENDS),
                b"\n" in piece,
                any(sign in piece for sign in _QUESTION_MARKS),
                _shape(text.decode(errors="ignore")[:1]),
            )
        )
    return torch.tensor(facts).T


def _shape(first: str) -> int:
    kinds = (first.isdigit(), first.isupper(), bool(first) and not first.isalnum())
    return next((number for number, holds in enumerate(kinds, 1) if holds), 0)
