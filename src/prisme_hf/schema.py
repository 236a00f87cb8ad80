"""What all checked settings share: their base class, and its errors in plain words."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from .errors import PrismeError, unknown

Count = Annotated[int, Field(ge=1, le=10**9)]
Amount = Annotated[int, Field(ge=0, le=10**9)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


S = TypeVar("S", bound=Section)


def require_choices(what: str, chosen: Sequence[Any], valid: Sequence[Any]) -> Any:
    for name in chosen:
        if name not in valid:
            raise unknown(what, name, valid)
        if chosen.count(name) > 1:
            raise PrismeError(f"{what} {name!r} is listed twice")
    return chosen


def validated(section: type[S], settings: dict[str, Any]) -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise _explain(error, section) from None


def _explain(error: ValidationError, section: Any) -> PrismeError:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"]]
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        for parent in place[:-1]:
            annotation = section.model_fields[parent].annotation
            section = (*get_args(annotation), annotation)[0]  # through `| None`
        return unknown("config key", key, section.model_fields)
    if problem["type"] == "value_error":
        return PrismeError(f"{key + ': ' if key else ''}{problem['ctx']['error']}")
    if problem["type"] == "missing":
        return PrismeError(f"{key} must be set")
    reason = "should be a list, as in [a, b]" if problem["type"] == "tuple_type" else problem["msg"]
    return PrismeError(f"{key}: {reason}; got {problem['input']!r:.80}")
