"""Records as examples, whatever their columns are called."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import PrismeError, unknown
from .records import Record, column_key, make_record

PROMPT_COLUMNS = ("prompt", "question")
ANSWER_COLUMNS = ("answer", "completion")
ROLES = ("system", "user", "assistant", "tool")

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Example:
    """A prompt (text or chat turns) and its answer. Plain text is an answer with no prompt."""

    id: str
    prompt: str | Messages
    answer: str
    where: str = field(default="", compare=False)
    tags: Mapping[str, Any] = field(default_factory=dict, compare=False)  # such as family and depth

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> "Example":
        tags = {key: item[key] for key in item if key not in ("id", "prompt", "answer")}
        return cls(item["id"], item["prompt"], item["answer"], item["id"], tags)

    def turns(self) -> Messages:
        """The prompt as a conversation."""
        prompt = self.prompt
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def as_item(self) -> dict[str, Any]:
        return {"id": self.id, **self.tags, "prompt": self.prompt, "answer": self.answer}


@dataclass(frozen=True)
class Columns:
    """Column names chosen by the user; the usual names are found without them."""

    prompt: str | None = None
    answer: str | None = None

    def find(self, keys: Collection[str]) -> list[tuple[str | None, str]]:
        """Every (prompt column, answer column) that `keys` could mean."""
        prompts = [column_key(self.prompt)] if self.prompt else PROMPT_COLUMNS
        answers = [column_key(self.answer)] if self.answer else ANSWER_COLUMNS
        pairs = [(p, a) for p in prompts for a in answers if p in keys and a in keys]
        if pairs or self.prompt or self.answer:
            return list(pairs)
        # `text` beside a lone prompt or answer column is likelier its other half than plain text.
        half = any(key in keys for key in (*prompts, *answers))
        alone = ("messages",) if half else ("messages", "text")
        return next(([(None, key)] for key in alone if key in keys), [])


def to_examples(records: Sequence[Record], columns: Columns) -> list[Example]:
    return [_to_example(str(number), record, columns) for number, record in enumerate(records)]


def _to_example(identifier: str, record: Record, columns: Columns) -> Example:
    where = record.where
    fields = record.fields
    found = columns.find(fields)
    if len(found) != 1:
        problem = "could be read in several ways" if found else "hold no prompt and answer"
        raise PrismeError(
            f"{where}: the columns ({', '.join(filter(None, fields))}) {problem}; "
            "name them with --prompt-column and --answer-column"
        )
    prompt_key, answer_key = found[0]
    if prompt_key is None and answer_key == "text":
        return Example(identifier, "", _text(record, "text"), where)
    if prompt_key is None or isinstance(fields[prompt_key], list):
        turns = _turns(record, prompt_key) if prompt_key else []
        if prompt_key and not isinstance(fields[answer_key], list):
            return Example(identifier, turns, _text(record, answer_key), where)
        *turns, last = turns + _turns(record, answer_key)
        if last["role"] != "assistant" or not last["content"].strip() or not turns:
            raise PrismeError(f"{where}: a conversation must end with the assistant's answer")
        return Example(identifier, turns, last["content"], where)
    prompt = _text(record, prompt_key)
    answer = _text(record, answer_key)
    # A completion continues its prompt letter for letter. An answer is a new word, and needs its
    # space to tokenise like its mention in the prompt.
    if answer_key != "completion" and not (prompt[-1].isspace() or answer[0].isspace()):
        answer = f" {answer}"
    return Example(identifier, prompt, answer, where)


def _text(record: Record, key: str) -> str:
    value = record.fields[key]
    if isinstance(value, list | dict | bytes):
        raise PrismeError(f"{record.where}: {key!r} holds a {type(value).__name__}, not text")
    text = json.dumps(value) if isinstance(value, bool) else "" if value is None else str(value)
    if not text.strip() or value != value:  # NaN is how a numeric column says "empty"
        raise PrismeError(f"{record.where}: {key!r} is empty")
    return _encodable(text, record.where)


def _encodable(text: str, where: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise PrismeError(f"{where}: the text holds half of a surrogate pair") from None
    return text


def _turns(record: Record, key: str) -> Messages:
    turns = record.fields[key]
    if isinstance(turns, str):  # a table's cell
        try:
            turns = json.loads(turns, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            turns = None
    if not turns or not isinstance(turns, list) or not all(isinstance(t, dict) for t in turns):
        raise PrismeError(f"{record.where}: {key!r} must be a list of role and content objects")
    messages = []
    for turn in turns:
        fields = make_record(record.where, list(turn.items())).fields
        role, content = str(fields.get("role")).strip().lower(), fields.get("content")
        if role not in ROLES:
            raise PrismeError(f"{record.where}: {unknown('role', role, ROLES)}")
        if not isinstance(content, str):
            raise PrismeError(f"{record.where}: a {role} message has no text as its content")
        messages.append({"role": role, "content": _encodable(content, record.where)})
    return messages
