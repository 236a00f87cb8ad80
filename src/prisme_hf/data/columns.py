"""Records as examples, whatever their columns are called."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import NamedTuple

from ..errors import PrismeError
from .conversations import read_list, read_turns
from .examples import Example, Messages, as_new_word, good_answers, says_no
from .passages import passages_of
from .records import UNNAMED, Record, column_key, text_of
from .splits import Purpose, listed

logger = logging.getLogger(__name__)

CLASS_COLUMNS: tuple[str, ...] = (
    "label",
    "labels",
    "class",
    "category",
    "intent",
    "sentiment",
    "topic",
)
# The names of (prompt columns, answer columns). The first form that a record has is its own.
FORMS = (
    (("prompt", "question"), ("answer", "completion")),
    (("prompt", "question", "instruction"), ("output", "response", "answer", "answers")),
    (("input", "text"), ("output", "target", "label")),
    (("input", "text"), ("labels",)),
    (("input", "text", "query", "sentence"), ("answer", "answers", *CLASS_COLUMNS)),
    (("prompt", "question", "instruction"), CLASS_COLUMNS),
)
# The first of these that a record has goes before its prompt.
_CONTEXTS: tuple[str, ...] = (
    "context",
    "contexts",
    "passage",
    "passages",
    "paragraph",
    "paragraphs",
)
_CONTEXTS += ("story", "document", "documents", "ctxs")
UNANSWERABLE = "unanswerable"  # the answer to a question that SQuAD 2 gives none
CONVERSATIONS = ("messages", "conversations")
COMPLETION = "completion"  # it continues its prompt letter for letter, unlike an answer
# A row is bad if one of these says no, as TRL and LLaMA-Factory write it.
_VERDICTS = ("weight", "label", "kto tag")
_YES_OR_EMPTY = ("true", "1", "1.0", "none", "")
_IDENTIFIERS = ("id", "idx", "index", "url")  # beside `text`, these are no answers


class Layout(NamedTuple):
    """Which columns of a record hold what. With no prompt, the answer's column holds it all."""

    prompt: str | None
    answer: str | None


@dataclass(frozen=True)
class Columns:
    """What the user says of the columns; the usual names are found without it."""

    prompt: str | None = None
    answer: str | None = None
    template: str | None = None  # builds the prompt, as in "{context}\n{question}"
    has_answers: bool = True
    encoding: str | None = None  # of text files, that are not Unicode
    trained: Layout | None = None  # a model's own columns, which come before the usual ones
    reads_passages: bool = True  # from a column such as `story`, and not only from `context`
    reads_aliases: bool = True  # from `answers`, beside an `answer`

    def __post_init__(self) -> None:
        if self.template is not None and (self.prompt or not self._template_keys()):
            raise PrismeError("a prompt template names a {column}, and replaces --prompt-column")

    def layouts(self, keys: Collection[str]) -> list[Layout]:
        """Every way in which `keys` could be read."""
        if self.template and not all(key in keys for key in self._template_keys()):
            return []
        own_prompt, own_answer = (
            key if key in keys else None for key in self.trained or (None, None)
        )
        prompt = self.prompt or own_prompt
        answer = self.answer or (
            own_answer if prompt or self.template or own_answer == "text" else None
        )
        named_prompt = self._template_keys()[:1] or ([column_key(prompt)] if prompt else [])
        is_named = bool(named_prompt or answer)
        conversations = [Layout(None, key) for key in CONVERSATIONS if key in keys and not is_named]
        if conversations and not self.has_answers:
            return conversations[:1]
        for usual_prompts, usual_answers in FORMS[:1] if conversations else FORMS:
            prompts = [key for key in named_prompt or usual_prompts if key in keys]
            answers = [column_key(answer)] if answer else usual_answers
            found = [key for key in answers if key in keys] if self.has_answers else [None]
            if layouts := [Layout(p, a) for p in prompts for a in found if p != a]:
                return layouts
        # `text` beside a lone prompt or answer column is likelier its other half than plain text.
        is_half = any(key in keys for names in FORMS[0] for key in names)
        is_plain_text = "text" in keys and (self._is_told_plain_text() or not (is_named or is_half))
        return conversations[:1] or ([Layout(None, "text")] if is_plain_text else [])

    def is_header(self, keys: Collection[str]) -> bool:
        return bool(self.layouts(keys))

    def _is_told_plain_text(self) -> bool:
        """By `--answer-column text` with no prompt, now or when the model was trained."""
        answer = self.answer or (self.trained.answer if self.trained else None)
        has_prompt = self.prompt or self.template or (self.trained and self.trained.prompt)
        return self.has_answers and not has_prompt and column_key(answer or "") == "text"

    def commonest_layout(self, records: Sequence[Record]) -> Layout:
        return Counter(map(self._layout, records)).most_common(1)[0][0]

    def to_examples(
        self, records: Sequence[Record], purpose: Purpose = "training"
    ) -> list[Example]:
        """Rows that are marked as bad, and columns of text that are not read, get a message."""
        examples = []
        bad = []
        unread: dict[str, None] = {}
        marks = _row_marks(records, purpose) if self.has_answers else []
        aliases = _alias_columns(records) if self.reads_aliases else []
        for number, record in enumerate(records):
            used: set[str] = set()
            blank = Example(str(number), "", "", record.where, record=record)
            example = self._to_example(blank, record, used)
            if example is None or _is_marked_bad(record, marks, used):
                bad.append(record.where)
            else:
                examples.append(_with_aliases(example, aliases, used))
            used.update(marks)
            texts = (k for k, value in record.fields.items() if k not in used and _is_text(value))
            unread |= dict.fromkeys(key for key in texts if not _is_identifier(key))
        if unread and self.has_answers:
            logger.warning(f"columns not used: {', '.join(unread)}; --prompt-template can add them")
        if bad:
            notice = f"{len(bad):,} rows are marked as bad, by a weight or label of 0 or false"
            if not examples:
                raise PrismeError(f"{bad[0]}: all {notice}")
            logger.warning(f"{notice}, and are left out; the first is {bad[0]}")
        return examples

    def _to_example(self, example: Example, record: Record, used: set[str]) -> Example | None:
        """Fill in `example`, and add the columns read to `used`. None if no answer is good."""
        fields = record.fields
        prompt_key, answer_key = self._layout(record)
        used |= {key for key in (prompt_key, answer_key) if key}
        if prompt_key is None and answer_key == "text":
            self._require_no_answers(record)
            return replace(example, answer=text_of(record, "text"))
        prompt = self._prompt(record, prompt_key, used) if prompt_key else []
        if _is_text(fields.get("system")) and "system" not in used and not self.template:
            used.add("system")
            system = {"role": "system", "content": text_of(record, "system")}
            prompt = [system, *replace(example, prompt=prompt).turns()]
        if fields.get("tools") and isinstance(prompt, list):
            used.add("tools")
            example = replace(example, tools=read_list(record, "tools") or None)
        example = replace(example, prompt=prompt)
        if answer_key is None:
            return example
        if prompt_key and not _holds_turns(fields[answer_key]):
            answer, *others = _accepted_answers(record, answer_key)
            if isinstance(prompt, str) and answer_key != COMPLETION and not prompt[-1].isspace():
                answer = as_new_word(answer)
            return replace(example, answer=answer, also_accepted=tuple(others))
        *turns, last = example.turns() + read_turns(record, answer_key)
        if not self.has_answers:
            return replace(example, prompt=turns if last["role"] == "assistant" else [*turns, last])
        says_something = last["content"].strip() or last.get("tool_calls")
        if last["role"] != "assistant" or not says_something or not turns:
            raise PrismeError(
                f"{record.where}: a conversation must end with the assistant's answer"
            )
        good = good_answers(turns := [*turns, last])
        return example.answered_by(turns[: good[-1]], turns[good[-1]]) if good else None

    def _require_no_answers(self, record: Record) -> None:
        """Any other column may be what a `text` was meant to be answered with."""
        others = [key for key in record.fields if key != "text" and not _is_identifier(key)]
        if others and not self._is_told_plain_text():
            raise PrismeError(
                f"{record.where}: which column holds the answers: {listed(others)}? Name it with "
                "--answer-column; or pass `--answer-column text` to train on the plain text"
            )

    def _layout(self, record: Record) -> Layout:
        found = self.layouts(record.fields)
        if len(found) == 1:
            return found[0]
        wanted = "prompt and answer" if self.has_answers else "prompt"
        problem = "could be read in several ways" if found else f"hold no {wanted}"
        if missing := [key for key in self._template_keys() if key not in record.fields]:
            problem = f"lack the prompt template's {missing[0]!r}"
        raise PrismeError(
            f"{record.where}: the columns ({', '.join(record.fields)}) {problem}; "
            "name them with --prompt-column and --answer-column"
        )

    def _prompt(self, record: Record, key: str, used: set[str]) -> str | Messages:
        if self.template:
            used.update(self._template_keys())
            prompt = "".join(
                text + (passages_of(record, column_key(name), may_be_empty=True) if name else "")
                for text, name, _, _ in Formatter().parse(self.template)
            )
            if not prompt.strip():
                raise PrismeError(f"{record.where}: the prompt template gives no text")
            return prompt
        if _holds_turns(record.fields[key]):
            return read_turns(record, key)
        # A question's context goes before it, and an instruction's input after.
        context = context_column(record.fields, used) if self.reads_passages else "context"
        around = (context or key, key, "input")
        keys = [
            k
            for k in dict.fromkeys(around)
            if k == key or (k not in used and _is_text(record.fields.get(k)))
        ]
        used.update(keys)
        return "\n\n".join(passages_of(record, each) for each in keys)

    def _template_keys(self) -> list[str]:
        try:
            parts = list(Formatter().parse(self.template or ""))
        except ValueError as error:
            raise PrismeError(f"the prompt template: {error}; write a brace twice") from None
        return [column_key(name) for _, name, _, _ in parts if name]


def context_column(fields: Mapping[str, object], taken: Collection[str | None]) -> str | None:
    return next((key for key in _CONTEXTS if key not in taken and _is_text(fields.get(key))), None)


def _row_marks(records: Sequence[Record], purpose: Purpose) -> list[str]:
    """The columns that may mark a row as bad: those that only ever say yes or no.

    A parcel's `weight` or a text's class is no verdict on its row.
    """

    def is_verdict(key: str) -> bool:
        values = {str(record.fields.get(key)).strip().lower() for record in records}
        return all(says_no(value) or value in _YES_OR_EMPTY for value in values)

    return list(filter(is_verdict, [*_VERDICTS, "train"] if purpose == "training" else _VERDICTS))


def _is_marked_bad(record: Record, marks: list[str], used: set[str]) -> bool:
    """A `label` or a `weight` judges a response. Beside a class, it describes the text."""
    has_response = not used.isdisjoint((COMPLETION, "answer", "response", *CONVERSATIONS))
    own = (m for m in marks if m not in used and (has_response or m not in ("label", "weight")))
    return any(says_no(record.fields.get(mark)) for mark in own)


def _accepted_answers(record: Record, key: str) -> list[str]:
    """One answer or a list of them, perhaps in SQuAD's objects, whose `text` they are."""
    values = _answer_values(record.fields[key])
    if not values and key == "answers" and "context" in record.fields:
        return [UNANSWERABLE]
    texts = [text_of(replace(record, fields={key: each}), key) for each in values or [None]]
    # A row's several labels, or a vector of numbers, are one answer and not a choice of answers.
    is_vector = key != "answers" and not any(isinstance(each, str) for each in values)
    is_whole = is_vector or re.search(r"\b(label|tag|class|categor|target)", key)
    return [", ".join(texts)] if is_whole else texts


def _answer_values(value: object) -> list[object]:
    value = value.get("text", value) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    return [each.get("text", each) if isinstance(each, dict) else each for each in values]


def _alias_columns(records: Sequence[Record]) -> list[str]:
    """Those that list other right answers. `answers` that always differ are a row's options."""
    lists = (_answer_values(r.fields["answers"]) for r in records if r.fields.get("answers"))
    are_aliases = any(len(set(map(str, values))) == 1 for values in lists)
    return ["answer aliases", "answers"] if are_aliases else ["answer aliases"]


def _with_aliases(example: Example, columns: list[str], used: set[str]) -> Example:
    """Accept what these columns list beside an `answer`, and add them to `used`."""
    lists = [key for key in columns if isinstance(example.fields.get(key), list | dict)]
    if not lists or "answer" not in used:
        return example
    used.update(lists)
    values = (value for key in lists for value in _answer_values(example.fields[key]))
    texts = dict.fromkeys([*example.also_accepted, *(v for v in values if isinstance(v, str))])
    return replace(example, also_accepted=tuple(t for t in texts if t != example.answer.strip()))


def _holds_turns(value: object) -> bool:
    """A list of messages, and not of passages or of SQuAD's answers."""
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return any(column_key(name) in ("role", "from") for name in value[0])


def _is_identifier(key: str) -> bool:
    return key in _IDENTIFIERS or key.startswith(UNNAMED)


def _is_text(value: object) -> bool:
    """Or a list or an object, which may hold text."""
    return bool(
        value.strip() if isinstance(value, str) else isinstance(value, list | dict) and value
    )
