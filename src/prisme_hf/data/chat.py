"""What a model's chat template writes for a prompt, and for the answer that follows it."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from string import Formatter
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..errors import PrismeError
from .examples import Example, Message, Messages

_REASONING = ("reasoning_content", "reasoning", "thinking")
# Marks a place across which no token may reach. Half a surrogate pair is in no valid text.
TOKEN_BREAK = "\ud800"
_SEARCH = re.compile(r"""split\(\s*["']([^"'\s]+)["']|["']([^"'\s]+)["']\s+(?:not\s+)?in\s""")
_PROBE = Example("", "?", "ANSWER", "the chat template")


def chat_prompt(tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
    turns = example.turns()
    prompt = _render(tokenizer, example, turns, add_generation_prompt=True)
    for number, turn in enumerate(turns):
        if (text := turn["content"].strip()) and text not in prompt:  # left out, or only rewritten?
            changed = [*turns[:number], turn | {"content": "?"}, *turns[number + 1 :]]
            if _render(tokenizer, example, changed, add_generation_prompt=True) == prompt:
                raise PrismeError(
                    f"{example.where}: this model's chat template leaves out message {number + 1}, "
                    f"whose role is {turn['role']}; give its text to another message"
                )
    return prompt


def chat_answer(tokenizer: PreTrainedTokenizerBase, example: Example, prompt: str) -> str:
    """All that the template writes after `prompt` in the finished conversation."""
    whole = _finished(tokenizer, example)
    for name, without in _each_left_out(example).items():
        if _finished(tokenizer, without) == whole:
            raise PrismeError(
                f"{example.where}: this model's chat template leaves out {name}; "
                "remove it from the data, or use a model whose template writes it"
            )
    if whole.startswith(prompt):
        return whole.removeprefix(prompt)
    # The generation prompt has something that a finished turn lacks. It is what the model will be
    # served, so the answer follows it, from its own first letter on.
    marked = _finished(tokenizer, replace(example, answer=_PROBE.answer))
    if example.answer_fields or _PROBE.answer not in marked:
        raise PrismeError(
            f"{example.where}: the chat template writes this turn in a way that does not follow "
            "from its generation prompt"
        )
    return example.answer.strip() + marked.rpartition(_PROBE.answer)[2]


def dated(tokenizer: PreTrainedTokenizerBase, example: Example, date: str) -> Example:
    """With a template that prints `date` for today's. No function can be passed to a template."""
    template = re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
        lambda call: call[1] + datetime.fromisoformat(date).strftime(call[2]) + call[1],
        tokenizer.get_chat_template(None, example.tools),
    )
    options = {**(example.template_options or {}), "chat_template": template}
    return replace(example, template_options=options)


def with_special_tokens_as_text(
    tokenizer: PreTrainedTokenizerBase,
    examples: Sequence[Example],
    stops: Collection[int],
    prompt_template: str | None = None,
) -> list[Example]:
    """Break each special token in a prompt, so that typing one cannot end or open a turn.

    Those that `prompt_template` itself writes are kept, and so are those in an assistant's turn
    that the chat template looks for, such as the end of a thought.
    """
    added = tokenizer.added_tokens_decoder
    # Some tokenizers do not mark their stop token as special. White space is always ordinary text.
    endings = {added[n].content for n in stops if n in added and added[n].content.strip()}
    special = {token.content for token in added.values() if token.special} | endings
    anyones = _starts_of(special)
    assistants = _starts_of(special - _looked_for(tokenizer) | endings)
    wording = [text for text, _, _, _ in Formatter().parse(prompt_template or "")]
    wording = [text.strip() for text in wording if anyones.search(text)]

    def turn_as_text(turn: Message) -> Message:
        is_assistants = turn["role"] == "assistant" and "content" in turn
        content = {"content": _broken(turn["content"], assistants)} if is_assistants else {}
        return _broken(turn, anyones) | content

    def as_text(prompt: str | Messages) -> str | Messages:
        if not isinstance(prompt, str):
            return list(map(turn_as_text, prompt))
        done = ""
        for text in wording:
            before, found, after = prompt.partition(text)
            if found:
                done += _broken(before, anyones) + found
                prompt = after
        return done + _broken(prompt, anyones)

    return [replace(e, prompt=as_text(e.prompt), tools=_broken(e.tools, anyones)) for e in examples]


def _starts_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches each token's first character alone, so that one token cannot hide inside another."""
    return re.compile(f"(?={'|'.join(map(re.escape, sorted(tokens))) or '(?!)'}).", re.DOTALL)


def _broken(value: Any, starts: re.Pattern[str]) -> Any:
    """A text, or every text in a JSON value."""
    if isinstance(value, str):
        return starts.sub(rf"\g<0>{TOKEN_BREAK}", value)
    if isinstance(value, dict):
        return {_broken(key, starts): _broken(inner, starts) for key, inner in value.items()}
    return [_broken(inner, starts) for inner in value] if isinstance(value, list) else value


def _looked_for(tokenizer: PreTrainedTokenizerBase) -> set[str]:
    """The texts at which the chat template splits a message, or that it tests one for."""
    return {split or tested for split, tested in _SEARCH.findall(_template_source(tokenizer))}


def _template_source(tokenizer: PreTrainedTokenizerBase) -> str:
    templates = tokenizer.chat_template or ""
    return "\n".join(templates.values()) if isinstance(templates, dict) else templates


def script_prompt(example: Example) -> str:
    """A model with no chat template reads a conversation as a script."""
    if needs_template := _each_left_out(example):
        raise PrismeError(f"{example.where}: {next(iter(needs_template))} needs a chat template")
    if isinstance(example.prompt, str):
        return example.prompt
    turns = "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in example.prompt)
    return f"{turns}Assistant:\n"


def end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The special token with which the template closes an answer; it is often not EOS."""
    tail = _finished(tokenizer, _PROBE).rpartition(_PROBE.answer)[2]
    ids = tokenizer(tail, add_special_tokens=False)["input_ids"]
    return next((token for token in ids if token in tokenizer.added_tokens_decoder), None)


def answer_marker(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """What a model writes just before its answer proper, such as `</think>`."""
    written = chat_answer(tokenizer, _PROBE, chat_prompt(tokenizer, _PROBE))
    return next(reversed(written.rpartition(_PROBE.answer)[0].split()), None)


def _each_left_out(example: Example) -> dict[str, Example]:
    """For each thing that a template may not know, the example without it.

    Earlier turns' reasoning is not among them, since templates drop that on purpose.
    """

    def less(turn: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: value for key, value in turn.items() if key != name}

    fields = example.answer_fields or {}
    variants = {
        name: replace(example, answer_fields=less(fields, name))
        for name in _REASONING
        if fields.get(name)
    }
    if any("tool_calls" in turn for turn in (*example.turns(), fields)):
        prompt = [less(turn, "tool_calls") for turn in example.turns()]
        variants["tool_calls"] = replace(
            example, prompt=prompt, answer_fields=less(fields, "tool_calls")
        )
    return variants | ({"tools": replace(example, tools=None)} if example.tools else {})


def _finished(tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
    return _render(tokenizer, example, [*example.turns(), example.answer_turn()])


def _render(
    tokenizer: PreTrainedTokenizerBase, example: Example, turns: Messages, **options: Any
) -> str:
    options = {**(example.template_options or {}), **options}
    if "developer" not in _template_source(tokenizer):  # OpenAI's newer name for `system`
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
    try:
        return tokenizer.apply_chat_template(turns, example.tools, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise PrismeError(f"{example.where}: the chat template refuses this: {error}") from None
