"""An answer's evidence: the few sentences of its prompt that it rests on, and where it stands."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..data.examples import Messages, canonical
from ..data.sentences import sentence_spans, units
from ..terminal import printable

MAX_SENTENCES = 8
_LEAST_SHARE = 0.05  # of the largest weight
_LEAST_WEIGHT = 0.1  # in nats
_ASKS = tuple("?:=>？：")  # noqa: RUF001 - the end of a question, or of the cue for its answer
_NAME_FACTOR = 4  # a shared name or number links two sentences more than another word does


class Quote(NamedTuple):
    """`text` is `prompt[start:end]`; in a conversation, of the content of one `message`."""

    text: str
    start: int
    end: int
    message: int | None = None

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Evidence(NamedTuple):
    sentences: list[Quote]  # in the order of the chain, from the question to the answer
    span: Quote | None  # the answer in the prompt, if it is copied from there

    def as_json(self) -> dict[str, Any]:
        sentences = [sentence.as_json() for sentence in self.sentences]
        return {"evidence": sentences, "span": self.span and self.span.as_json()}

    def lines(self) -> list[str]:
        """For a terminal."""
        return [
            f"  {number}. {printable(sentence.text)}  [{sentence.start}:{sentence.end}]"
            for number, sentence in enumerate(self.sentences, 1)
        ] or ["  It rests on no one sentence."]


@dataclass(frozen=True)
class SplitPrompt:
    """A prompt in sentences."""

    statements: list[Quote]
    tokens: list[range]  # the positions of each statement
    question: list[Quote]  # what ends the prompt, which is no evidence

    @classmethod
    def of(cls, prompt: str | Messages, pieces: Sequence[bytes]) -> "SplitPrompt":
        """`pieces` are what each of the prompt's tokens spells, a chat template's among them."""
        sentences = list(_sentences(prompt))
        asking = len(sentences)
        while asking and sentences[asking - 1].text.endswith(_ASKS):
            asking -= 1
        spelled = b"".join(pieces)
        ends = list(accumulate(map(len, pieces)))
        statements = []
        tokens: list[range] = []
        at = 0
        for sentence in sentences[:asking]:
            if found := _find(sentence.text, spelled, at):
                start, at = found
                first = max(bisect_right(ends, start), tokens[-1].stop if tokens else 0)
                statements.append(sentence)
                # The last token thinks, so it has to stay.
                tokens.append(range(first, min(bisect_left(ends, at) + 1, len(pieces) - 1)))
        return cls(statements, tokens, sentences[asking:])

    def evidence(self, weights: Sequence[float], answer: str, is_span: bool) -> Evidence:
        """From each statement's weight. With `is_span`, the answer had to be copied."""
        ranked = sorted(range(len(weights)), key=lambda number: -weights[number])
        least = max(_LEAST_WEIGHT, _LEAST_SHARE * max(weights, default=0))
        chosen = [self.statements[n] for n in ranked if weights[n] >= least][:MAX_SENTENCES]
        places = [*(self.statements[number] for number in ranked), *self.question]
        mentions = ((place, _mention(answer, place)) for place in places)
        home, span = next((pair for pair in mentions if pair[1]), (None, None))
        if home in chosen or (is_span and home in self.statements):
            others = [sentence for sentence in chosen if sentence != home]
            return Evidence(self._in_order(others[: MAX_SENTENCES - 1], home), span)
        return Evidence(self._in_order(chosen, None), span if is_span else None)

    def _in_order(self, sentences: list[Quote], last: Quote | None) -> list[Quote]:
        """So that each shares rare words with the one before, and the first with the question."""
        question = Quote(" ".join(sentence.text for sentence in self.question), -1, -1)
        words = {each: set(re.findall(r"\w+", each.text)) for each in (question, *self.statements)}
        counts = Counter(word for each in self.statements for word in words[each])

        def link(one: Quote, other: Quote) -> float:
            shared = sorted(words[one] & words[other])
            return sum((1 if w[0].islower() else _NAME_FACTOR) / counts[w] ** 2 for w in shared)

        def chain_from(first: Quote) -> list[Quote]:
            chain = [first]
            while rest := [sentence for sentence in sentences if sentence not in chain]:
                chain.append(max(rest, key=lambda sentence: link(chain[-1], sentence)))
            return chain

        def strength(chain: list[Quote]) -> float:
            # A square root favours a chain with no missing link over one with a few strong ones.
            return sum(link(*pair) ** 0.5 for pair in pairwise([question, *chain]))

        ending = [last] if last else []
        return max(
            (chain_from(first) + ending for first in sentences), key=strength, default=ending
        )


def _sentences(prompt: str | Messages) -> Iterator[Quote]:
    texts = [(None, prompt)] if isinstance(prompt, str) else enumerate(t["content"] for t in prompt)
    for message, text in texts:
        for start, end in sentence_spans(text or ""):
            yield Quote(text[start:end], start, end, message)


def _find(sentence: str, spelled: bytes, start: int) -> tuple[int, int] | None:
    """Its offsets in the bytes of a prompt's tokens, which a tokenizer may have normalised."""
    for text in (sentence, canonical(sentence), unicodedata.normalize("NFKC", sentence)):
        wanted = text.encode(errors="replace")
        if (at := spelled.find(wanted, start)) >= 0:
            return at, at + len(wanted)
    return None


def _mention(answer: str, sentence: Quote) -> Quote | None:
    """The answer's first occurrence in the sentence, as whole words."""
    starts, ends = zip(*units(sentence.text), strict=True)
    for text in (answer, unicodedata.normalize("NFD", answer)):
        for at in starts:
            if text and sentence.text.startswith(text, at) and at + len(text) in ends:
                start = sentence.start + at
                return Quote(text, start, start + len(text), sentence.message)
    return None
