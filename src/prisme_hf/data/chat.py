"""What a model's chat template writes for a prompt, and for the answer that follows it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..errors import PrismeError
from .examples import Example, Message, Messages

_REASONING = ("reasoning_content", "reasoning", "thinking")
# Marks a place across which no token may reach. Half a surrogate pair is in no valid text.
TOKEN_BREAK = "\ud800"
_PROBE = Example("", "?", "ANSWER", "the chat template")


def chat_prompt(tokenizer: PreTrainedTokenizerBase, example: Example) -> str:
    return _render(tokenizer, example, example.turns(), add_generation_prompt=True)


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
    tokenizer: PreTrainedTokenizerBase, examples: Sequence[Example]
) -> list[Example]:
    """Break each special token in a message, so that typing one cannot end or open a turn."""
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = re.compile("|".join(re.escape(token) for token in special) or "(?!)")

    def broken(turn: Message) -> Message:
        # Templates look for the assistant's own tokens, such as the end of a thought.
        if turn["role"] == "assistant" or not isinstance(turn.get("content"), str):
            return turn
        content = pattern.sub(lambda at: at[0][0] + TOKEN_BREAK + at[0][1:], turn["content"])
        return turn | {"content": content}

    return [replace(e, prompt=list(map(broken, e.turns()))) if e.prompt else e for e in examples]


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
    try:
        return tokenizer.apply_chat_template(turns, example.tools, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise PrismeError(f"{example.where}: the chat template refuses this: {error}") from None
