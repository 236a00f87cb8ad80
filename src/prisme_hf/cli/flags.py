"""Flags that are made from the options of `prisme_hf.fit`."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

import typer

from ..api.fit import OPTIONS, fit

_REQUIRED = ("data", "out")


def flag(name: str) -> Any:
    """For the option of this name, on any command that has it."""
    option = OPTIONS[name]
    is_repeated = list in (getattr(t, "__origin__", t) for t in get_args(_type_of(name)))
    return typer.Option(
        *filter(None, [option.flag]),
        help=option.help + " Repeat it for several." * is_repeated,
        min=option.min,
        max=option.max,
        callback=_with_line_breaks if name == "prompt_template" else None,
    )


def with_flags_of_fit(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a signature in which the command's `**flags` are spelled out."""
    *own, _ = signature(command).parameters.values()
    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY,
            default=Parameter.empty if name in _REQUIRED else None,
            annotation=Annotated[_type_of(name), flag(name)],
        )
        for name in OPTIONS
    ]
    parameters += [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in own]
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _type_of(name: str) -> Any:
    return (OPTIONS[name].flag_type or get_args(fit.__annotations__[name])[0]) | None


def _with_line_breaks(text: str | None) -> str | None:
    """A shell passes a line break as two characters."""
    return text and text.replace(r"\n", "\n")
