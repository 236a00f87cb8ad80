"""Records as examples, whatever their columns are called."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import NamedTuple

from ..errors import PrismeError
from ..terminal import say
from .conversations import read_list, read_turns
from .examples import Example, Messages, as_new_word, good_answers, says_no
from .records import Record, column_key, text_of

# The names of (prompt columns, answer columns). The first form that a record has is its own.
FORMS = (
    (("prompt", "question"), ("answer", "completion")),
    (("prompt", "question", "instruction"), ("output", "response", "answer", "answers")),
    (("input", "text"), ("output", "target", "label")),
    (("input", "text"), ("labels",)),
)
CONVERSATIONS = ("messages", "conversations")
COMPLETION = "completion"  # it continues its prompt letter for letter, unlike an answer
# A row is not learned from if one of these says no, as TRL and LLaMA-Factory write it.
_ROW_MARKS = ("weight", "train", "kto tag")
_YES_OR_EMPTY = ("true", "1", "1.0", "none", "")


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
    encoding: str | None = None  # of text files, where it is not UTF-8, UTF-16 or Western
    trained: Layout | None = None  # a model's own columns, which come before the usual ones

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
        answer = self.answer or (own_answer if prompt or self.template else None)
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
        is_plain_text = "text" in keys and not (is_named or is_half)
        return conversations[:1] or ([Layout(None, "text")] if is_plain_text else [])

    def commonest_layout(self, records: Sequence[Record]) -> Layout:
        return Counter(map(self._layout, records)).most_common(1)[0][0]

    def to_examples(self, records: Sequence[Record]) -> list[Example]:
        """Rows that are marked as bad, and columns of text that are not read, get a message."""
        examples = []
        bad = []
        unread: dict[str, None] = {}
        marks = _row_marks(records) if self.has_answers else []
        for number, record in enumerate(records):
            used: set[str] = set()
            blank = Example(str(number), "", "", record.where, fields=record.fields)
            example = self._to_example(blank, record, used)
            if example is None or _is_marked_bad(record, marks, used):
                bad.append(record.where)
            else:
                examples.append(example)
            used.update(marks)
            unread |= {k: None for k, v in record.fields.items() if k not in used and _is_text(v)}
        if unread and self.has_answers:
            say(f"columns not used: {', '.join(unread)}; --prompt-template can add them")
        if bad:
            notice = f"{len(bad):,} rows are marked as bad, by a weight or label of 0 or false"
            if not examples:
                raise PrismeError(f"{bad[0]}: all {notice}")
            say(f"{notice}, and are left out; the first is {bad[0]}")
        return examples

    def _to_example(self, example: Example, record: Record, used: set[str]) -> Example | None:
        """Fill in `example`, and add the columns read to `used`. None if no answer is good."""
        fields = record.fields
        prompt_key, answer_key = self._layout(record)
        used |= {key for key in (prompt_key, answer_key) if key}
        if prompt_key is None and answer_key == "text":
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

    def _layout(self, record: Record) -> Layout:
        found = self.layouts(record.fields)
        if len(found) == 1:
            return found[0]
        wanted = "prompt and answer" if self.has_answers else "prompt"
        problem = "could be read in several ways" if found else f"hold no {wanted}"
        if missing := [key for key in self._template_keys() if key not in record.fields]:
            problem = f"lack the prompt template's {missing[0]!r}"
        raise PrismeError(
            f"{record.where}: the columns ({', '.join(filter(None, record.fields))}) {problem}; "
            "name them with --prompt-column and --answer-column"
        )

    def _prompt(self, record: Record, key: str, used: set[str]) -> str | Messages:
        if self.template:
            used.update(self._template_keys())
            prompt = "".join(
                text + (text_of(record, column_key(name), may_be_empty=True) if name else "")
                for text, name, _, _ in Formatter().parse(self.template)
            )
            if not prompt.strip():
                raise PrismeError(f"{record.where}: the prompt template gives no text")
            return prompt
        if isinstance(record.fields[key], list):
            return read_turns(record, key)
        # A question's context goes before it, and an instruction's input after.
        around = ("context", key, "input")
        keys = [
            k
            for k in dict.fromkeys(around)
            if k == key or (k not in used and _is_text(record.fields.get(k)))
        ]
        used.update(keys)
        return "\n\n".join(text_of(record, each) for each in keys)

    def _template_keys(self) -> list[str]:
        try:
            parts = list(Formatter().parse(self.template or ""))
        except ValueError as error:
            raise PrismeError(f"the prompt template: {error}; write a brace twice") from None
        return [column_key(name) for _, name, _, _ in parts if name]


def _row_marks(records: Sequence[Record]) -> list[str]:
    """The columns that may mark a row as bad. A `label` is one only if it always says yes or no."""
    labels = {str(record.fields.get("label")).strip().lower() for record in records}
    is_verdict = all(says_no(label) or label in _YES_OR_EMPTY for label in labels)
    return [*_ROW_MARKS, "label"] if is_verdict else list(_ROW_MARKS)


def _is_marked_bad(record: Record, marks: list[str], used: set[str]) -> bool:
    """A `label` judges a response. Beside any other answer, it is likelier the text's class."""
    has_response = not used.isdisjoint((COMPLETION, "answer", "response", *CONVERSATIONS))
    own = (mark for mark in marks if mark not in used and (mark != "label" or has_response))
    return any(says_no(record.fields.get(mark)) for mark in own)


def _accepted_answers(record: Record, key: str) -> list[str]:
    """One answer, a list of them, or SQuAD's object with such a list as its `text`."""
    value = record.fields[key]
    value = value.get("text", value) if isinstance(value, dict) else value
    values = value if isinstance(value, list) else [value]
    texts = [text_of(replace(record, fields={key: each}), key) for each in values or [None]]
    # A row's several labels, or a vector of numbers, are one answer and not a choice of answers.
    is_vector = key != "answers" and not any(isinstance(each, str) for each in values)
    is_whole = is_vector or re.search(r"\b(label|tag|class|categor|target)", key)
    return [", ".join(texts)] if is_whole else texts


def _holds_turns(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_text(value: object) -> bool:
    """Or a list or an object, which may hold text."""
    return bool(
        value.strip() if isinstance(value, str) else isinstance(value, list | dict) and value
    )
