"""A request's prompts as tokens. They get the tokens that they would have had in training."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..data.conversations import read_turns
from ..data.examples import Example, Messages
from ..data.records import Record
from ..inference.system import System
from ..model.backbone import head_weight_of
from .errors import ApiError, blaming

# Beside a message's role and content. A template reads the first; the rest only label a message.
_MESSAGE_FIELDS = {"name", "tool_calls", "tool_call_id", "reasoning_content"}
_MESSAGE_LABELS = {"id", "type", "status"}
_PLAIN_WORD = re.compile(r"[\w .,:-]{0,100}")


def read_conversation(
    system: System, field: str, messages: list[dict[str, Any]], options: Mapping[str, Any]
) -> tuple[Messages, list[int]]:
    """Its turns, and their tokens."""
    known = {"role", "content", *_MESSAGE_FIELDS, *_MESSAGE_LABELS}
    for message in messages:
        if others := [name for name, value in message.items() if value and name not in known]:
            raise ApiError(f"this server does not support a message's {others[0]!r}", field)
    _require_template_variables(system, options)
    with blaming(field):
        turns = read_turns(Record("the request", {field: messages}), field)
        return turns, system.encode(Example("", turns, "", "the request", template_options=options))


def _require_template_variables(system: System, options: Mapping[str, Any]) -> None:
    """They become keywords of `apply_chat_template`, where some would replace the template."""
    tokenizer = system.tokenizer
    template = str(tokenizer.chat_template) if system.prompting.chat else ""
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
    reserved |= {*tokenizer.special_tokens_map, "strftime_now", "raise_exception"}
    variables = set(re.findall(r"\w+", template)) - reserved if options else set()
    for name, value in options.items():
        if name not in variables:
            problem = f"this model's chat template has no setting {name!r}"
            raise ApiError(problem, "chat_template_kwargs")
        if not _PLAIN_WORD.fullmatch(str(value)):  # or it could hold a special token
            problem = f"{name!r} must be a boolean, a number or a few plain words"
            raise ApiError(problem, "chat_template_kwargs")


def completion_ids(system: System, prompt: str | Sequence[int], is_verbatim: bool) -> list[int]:
    """Only a model trained on plain prompts has a way of its own to be given a bare text."""
    if not isinstance(prompt, str):
        require_tokens(system, prompt, "prompt")
        return list(prompt)
    if not prompt:
        raise ApiError("one of the prompts is empty", "prompt")
    if is_verbatim or system.prompting.chat or system.prompting.script:
        return system.tokenizer(prompt, verbose=False).input_ids
    return system.encode(Example("", prompt, "", "the request"))


def require_tokens(system: System, ids: Collection[int], field: str) -> None:
    size = head_weight_of(system.backbone).shape[0]
    if strangers := [token for token in ids if not 0 <= token < size]:
        raise ApiError(f"{strangers[0]} is not a token; ids go from 0 to {size - 1}", field)
