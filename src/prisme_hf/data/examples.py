"""One example: a prompt and its answer.

Data takes three forms on its way to a model. A `Record` is an entry of a user's file, an `Example`
is what it means, and `TokenRows` are examples as a model reads them.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .records import Record

Message = dict[str, Any]  # a role and its content, and perhaps tool calls or reasoning
Messages = list[Message]

# A turn is not learned from if one of these says no, as OpenAI, Axolotl and SWIFT write it.
TURN_MARKS = ("weight", "train", "training", "loss")
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Chinese characters, with their punctuation.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uff00-\uff9f\U00020000-\U0003ffff"


@dataclass(frozen=True)
class Example:
    """The prompt is text or chat turns. Plain text is an answer with no prompt."""

    id: str
    prompt: str | Messages
    answer: str
    where: str = field(default="", compare=False)
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)  # such as family and depth
    also_accepted: tuple[str, ...] = ()  # right answers that are not trained on
    tools: list[Any] | None = None  # offered to the model
    answer_fields: Message | None = None  # of the answer's turn, beside its role and content
    template_options: Mapping[str, Any] | None = None  # keywords for the chat template
    record: Record | None = field(default=None, compare=False)  # that it was read from

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> "Example":
        tags = {key: item[key] for key in item if key not in ("id", "prompt", "answer")}
        return cls(item["id"], item["prompt"], item["answer"], item["id"], tags)

    @property
    def fields(self) -> Mapping[str, Any]:
        return self.record.fields if self.record else {}

    def as_item(self) -> dict[str, Any]:
        item = {"id": self.id, **self.tags, "prompt": self.prompt, "answer": self.answer}
        return item | self.extras()

    def extras(self) -> dict[str, Any]:
        names = ("also_accepted", "tools", "answer_fields")
        return {name: getattr(self, name) for name in names if getattr(self, name)}

    def turns(self) -> Messages:
        """The prompt as a conversation."""
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def answer_turn(self) -> Message:
        return {"role": "assistant", "content": self.answer.strip(), **(self.answer_fields or {})}

    def answered_by(self, prompt: Messages, turn: Message) -> "Example":
        others = {key: turn[key] for key in turn if key not in ("role", "content")}
        return replace(self, prompt=prompt, answer=turn["content"], answer_fields=others or None)

    def each_answer(self) -> list["Example"]:
        """An example for every good assistant turn, each with the prompt that it is served with."""
        turns = self.turns()
        return [*(self.answered_by(turns[:n], turns[n]) for n in good_answers(turns)), self]


def good_answers(turns: Messages) -> list[int]:
    """Where the assistant answers something, in a turn that is not marked as bad."""
    answers = (n for n, turn in enumerate(turns) if n and turn["role"] == "assistant")
    return [n for n in answers if not any(says_no(turns[n].get(mark)) for mark in TURN_MARKS)]


def canonical(text: str) -> str:
    """As answers are compared: stripped, and with accents composed as tokenizers often do."""
    return unicodedata.normalize("NFC", text.strip())


def question_key(prompt: str | Messages, answer: str) -> str:
    """Equal for copies of a prompt, whatever their spacing. Plain text is its own question."""
    asked = prompt or answer
    text = asked if isinstance(asked, str) else json.dumps(asked, ensure_ascii=False, default=str)
    return " ".join(canonical(text).split())


def says_no(mark: object) -> bool:
    return str(mark).strip().lower() in ("false", "0", "0.0")


def as_new_word(answer: str) -> str:
    """With the space that makes it tokenise like its mention in a text, if its script has any."""
    return answer if re.match(rf"[\s{UNSPACED}]|\Z", answer) else f" {answer}"
