"""The answers that a model is held to: a closed set of labels, or the spans of each prompt.

Either is a function from the tokens of an answer so far to the tokens that may follow them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from ..data.prompting import ONE_LINE, Prompting
from ..data.sentences import units
from ..data.vocabulary import BARRIER, Vocabulary


class AllowedTokens(Protocol):
    def __getitem__(self, written: tuple[int, ...], /) -> list[int]:
        """The tokens that may follow those of an answer so far."""


def label_trie(labels: Iterable[Sequence[int]]) -> dict[tuple[int, ...], list[int]]:
    """Each label's tokens end with the stop token, so one label may be the start of another."""
    following: dict[tuple[int, ...], set[int]] = {}
    for ids in labels:
        for place, token in enumerate(ids):
            following.setdefault(tuple(ids[:place]), set()).add(token)
    return {start: sorted(tokens) for start, tokens in following.items()}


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
        """Tokens that start every answer."""
        return self.prompting.opening(self.tokenizer)

    @cached_property
    def other_answers(self) -> list[list[int]]:
        """Those that are allowed beside spans: without the opening, and with the stop token."""
        answers = self.prompting.encode_answers(self.tokenizer, self.prompting.other_answers)
        return [answer[len(self.opening) :] for answer in answers]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer)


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
            raw = raw.replace(b"\n", BARRIER)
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
