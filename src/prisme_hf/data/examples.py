"""Examples from a file, a Hub dataset or the suite, whatever their columns are called."""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets

from ..errors import PrismeError, unknown
from .suite.builder import load_suite
from .tables import Record, column_key, make_record, read_records

MAX_EXAMPLES = 5_000_000
PROMPT_COLUMNS = ("prompt", "question")
ANSWER_COLUMNS = ("answer", "completion")
ROLES = ("system", "user", "assistant", "tool")

Messages = list[dict[str, str]]
Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class Example:
    """A prompt (text or chat turns) and its answer. Plain text is an answer with no prompt."""

    id: str
    prompt: str | Messages
    answer: str
    where: str = field(default="", compare=False)

    @classmethod
    def from_item(cls, item: Mapping[str, Any]) -> "Example":
        return cls(item["id"], item["prompt"], item["answer"], item["id"])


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


def read_examples(source: Source, columns: Columns | None = None) -> list[Example]:
    """Read a file, `suite[:SPLIT]`, a Hub dataset `OWNER/NAME[:CONFIG[:SPLIT]]`, or rows."""
    columns = columns or Columns()
    records = _read_source(source, columns)
    if not records:
        raise PrismeError(
            f"{source if isinstance(source, str | Path) else 'the data'} has no examples"
        )
    return [_to_example(str(number), record, columns) for number, record in enumerate(records)]


def _read_source(source: Source, columns: Columns) -> list[Record]:
    if not isinstance(source, str | os.PathLike):
        return _from_rows("the data", source)
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_file():
        return read_records(path, lambda keys: bool(columns.find(keys)))
    repo, _, rest = name.partition(":")
    if repo == "suite":
        return _from_rows(name, load_suite(rest or "train"))
    looks_local = path.suffix.lower() in (".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet")
    if not Path(repo).is_dir() and (looks_local or repo.count("/") != 1):
        raise PrismeError(f"no such file: {name} (a Hub dataset is named OWNER/NAME)")
    config, _, split = rest.partition(":")
    return _from_rows(name, datasets.load_dataset(repo, config or None, split=split or "train"))


def _from_rows(name: str, rows: Iterable[Mapping[str, Any]]) -> list[Record]:
    if isinstance(rows, datasets.Dataset):
        if len(rows) > MAX_EXAMPLES:
            raise PrismeError(f"{name} has more than the limit of {MAX_EXAMPLES:,} examples")
        rows = rows.to_list()
    return [make_record(f"{name}, row {n}", list(row.items())) for n, row in enumerate(rows, 1)]


def _to_example(identifier: str, record: Record, columns: Columns) -> Example:
    where, fields = record.where, record.fields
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
    prompt, answer = _text(record, prompt_key), _text(record, answer_key)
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
        except ValueError:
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
