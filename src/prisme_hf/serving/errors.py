"""Refusals and failures in OpenAI's form, since its clients show no message in any other."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import PrismeError
from ..model.errors import UnsupportedError

CLIENT_LEFT = 499  # as nginx counts it; nobody is there to receive it


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param = param
        self.status = status
        self.code = code

    def as_json(self) -> str:
        kinds = {429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error})


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """What the package refuses here is the fault of this field."""
    try:
        yield
    except (PrismeError, UnsupportedError) as error:
        raise ApiError(str(error), param) from None
