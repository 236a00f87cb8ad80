"""A record's conversation, in OpenAI's form or ShareGPT's, as the turns that a template takes."""

import json
from contextlib import suppress
from typing import Any

from ..errors import PrismeError, unknown
from .examples import Message, Messages
from .records import JSON, Record, require_encodable

ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def read_list(record: Record, key: str) -> list[dict[str, Any]]:
    """A list of objects, which a table's cell holds as JSON."""
    value = record.fields[key]
    with suppress(ValueError, RecursionError):
        value = JSON.decode(value) if isinstance(value, str) else value
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise PrismeError(f"{record.where}: {key!r} must be a list of objects")
    try:
        require_encodable(json.dumps(value, ensure_ascii=False, default=str), record.where)
    except RecursionError:
        raise PrismeError(f"{record.where}: {key!r} is nested too deeply") from None
    return value


def read_turns(record: Record, key: str) -> Messages:
    if turns := [_turn(entry, record.where) for entry in read_list(record, key)]:
        return turns
    raise PrismeError(f"{record.where}: {key!r} is empty")


def _turn(entry: dict[str, Any], where: str) -> Message:
    """Every field is kept. Parquet gives each turn all fields, so those that are null are not."""
    fields = {name.strip().lower(): value for name, value in entry.items() if value is not None}
    turn = {_SHAREGPT_FIELDS.get(name, name): value for name, value in fields.items()}
    role = str(turn.get("role")).strip().lower()
    if role == "function_call":
        role = "assistant"
        turn |= {"content": "", "tool_calls": _sharegpt_calls(turn.get("content"), where)}
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in ROLES:
        raise PrismeError(f"{where}: {unknown('role', role, ROLES)}")
    calls = turn.pop("tool_calls", None)
    content = _content(turn.get("content", "" if calls else None))
    if content is None:
        raise PrismeError(
            f"{where}: a {role} message has no text, or not only text, as its content"
        )
    if calls and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise PrismeError(f"{where}: tool_calls must be a list of objects")
    turn |= {"role": role, "content": content}
    return turn | {"tool_calls": [_with_parsed_arguments(c) for c in calls]} if calls else turn


def _sharegpt_calls(text: Any, where: str) -> list[dict[str, Any]]:
    """The turn's text is a call, or a list of them, as JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        parsed = JSON.decode(text)
        calls = parsed if isinstance(parsed, list) else [parsed]
        if calls and all(isinstance(call, dict) and "name" in call for call in calls):
            return [{"type": "function", "function": call} for call in calls]
    raise PrismeError(f"{where}: a function_call must be JSON, with a name and arguments")


def _content(value: Any) -> str | None:
    if isinstance(value, list):  # of typed parts
        texts = [part.get("text") if isinstance(part, dict) else None for part in value]
        return "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None
    return str(value) if isinstance(value, str | int | float) else None


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text, and templates expect an object."""
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        function = call["function"]
        return call | {"function": function | {"arguments": json.loads(function["arguments"])}}
    return call
