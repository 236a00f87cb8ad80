"""An answer's evidence: the few sentences of its prompt that it rests on, and where it stands."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple

from ..data.examples import Messages, canonical
from ..data.sentences import sentence_spans, units
from ..terminal import printable

MAX_SENTENCES = 8
_LEAST_SHARE = 0.05  # of the largest weight
_LEAST_WEIGHT = 0.1  # in nats
_ASKS = tuple("?:=>？：")  # noqa: RUF001 - the end of a question, or of the cue for its answer
_QUESTION_LINE = re.compile(r"^(?:Question|Q):.*", re.MULTILINE)
_NAME_FACTOR = 4  # a shared name or number links two sentences more than another word does


class Quote(NamedTuple):
    """`text` is `prompt[start:end]`; in a conversation, of the content of one `message`."""

    text: str
    start: int
    end: int
    message: int | None = None

    def overlaps(self, other: "Quote") -> bool:
        return self.message == other.message and self.start < other.end and other.start < self.end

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

    texts: dict[int | None, str]  # by message
    statements: list[Quote]
    tokens: list[range]  # the positions of each statement
    question: list[Quote]  # which is no evidence

    @classmethod
    def of(cls, prompt: str | Messages, pieces: Sequence[bytes]) -> "SplitPrompt":
        """`pieces` are what each of the prompt's tokens spells, a chat template's among them."""
        texts = _texts(prompt)
        sentences = [
            Quote(text[start:end], start, end, message)
            for message, text in texts.items()
            for start, end in sentence_spans(text)
        ]
        question = _question(sentences, texts[sentences[-1].message]) if sentences else set()
        spelled = b"".join(pieces)
        ends = list(accumulate(map(len, pieces)))
        statements = []
        tokens: list[range] = []
        at = 0
        for sentence in sentences:
            if not (found := _find(sentence.text, spelled, at)):
                continue
            start, at = found
            if sentence not in question:
                first = max(bisect_right(ends, start), tokens[-1].stop if tokens else 0)
                statements.append(sentence)
                # The last token thinks, so it has to stay.
                tokens.append(range(first, min(bisect_left(ends, at) + 1, len(pieces) - 1)))
        return cls(texts, statements, tokens, [each for each in sentences if each in question])

    def evidence(self, weights: Sequence[float], answer: str, is_span: bool) -> Evidence:
        """From each statement's weight. With `is_span`, the answer had to be copied."""
        ranked = sorted(range(len(weights)), key=lambda number: -weights[number])
        least = max(_LEAST_WEIGHT, _LEAST_SHARE * max(weights, default=0))
        chosen = [self.statements[n] for n in ranked if weights[n] >= least][:MAX_SENTENCES]
        places = [*(self.statements[number] for number in ranked), *self.question]
        mentions = (_mention(answer, place, self.texts[place.message]) for place in places)
        span = next(filter(None, mentions), None)
        homes = [each for each in self.statements if span and each.overlaps(span)][:MAX_SENTENCES]
        if is_span or (homes and homes[0] in chosen):
            others = [sentence for sentence in chosen if sentence not in homes]
            return Evidence(self._in_order(others[: MAX_SENTENCES - len(homes)], homes), span)
        return Evidence(self._in_order(chosen, []), None)

    def _in_order(self, sentences: list[Quote], ending: list[Quote]) -> list[Quote]:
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

        return max(
            (chain_from(first) + ending for first in sentences), key=strength, default=ending
        )


def _texts(prompt: str | Messages) -> dict[int | None, str]:
    if isinstance(prompt, str):
        return {None: prompt}
    return {number: turn["content"] or "" for number, turn in enumerate(prompt)}


def _question(sentences: list[Quote], text: str) -> set[Quote]:
    """The questions and cues that end a prompt, and a line that is labelled as its question.

    Failing both, a last paragraph of one sentence. `text` is the message with the last sentence.
    """
    last = sentences[-1]
    question = set(takewhile(lambda each: each.text.endswith(_ASKS), reversed(sentences)))
    lines = [Quote(line[0], *line.span(), last.message) for line in _QUESTION_LINE.finditer(text)]
    # A line that is most of the text has the facts too, as a word problem does.
    if lines and len(lines[-1].text) < len(text) / 2:
        question.update(filter(lines[-1].overlaps, sentences))
    opens_a_paragraph = text[: last.start].replace("\r", "").endswith("\n\n")
    return question or ({last} if opens_a_paragraph else set())


def _find(sentence: str, spelled: bytes, start: int) -> tuple[int, int] | None:
    """Its offsets in the bytes of a prompt's tokens, which a tokenizer may have normalised."""
    for text in (sentence, canonical(sentence), unicodedata.normalize("NFKC", sentence)):
        wanted = text.encode(errors="replace")
        if (at := spelled.find(wanted, start)) >= 0:
            return at, at + len(wanted)
    return None


def _mention(answer: str, sentence: Quote, text: str) -> Quote | None:
    """The answer's first occurrence, as whole words, that starts in this sentence of `text`."""
    for wanted in dict.fromkeys([answer, unicodedata.normalize("NFD", answer)]):
        within_reach = text[sentence.start : sentence.end + len(wanted)]
        starts, ends = zip(*units(within_reach), strict=True)
        for at in takewhile(lambda at: at < len(sentence.text), starts):
            if wanted and within_reach.startswith(wanted, at) and at + len(wanted) in ends:
                start = sentence.start + at
                return Quote(wanted, start, start + len(wanted), sentence.message)
    return None
