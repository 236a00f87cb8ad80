"""What an endpoint has to say: how to read its request, and how to word the answers."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar, Generic, TypeVar

from openai import BaseModel
from openai.types import CompletionUsage

from ..inference.system import System
from .pending import Order, PendingRequest, Piece
from .requests import Request

R = TypeVar("R", bound=Request)


class Endpoint(Generic[R]):
    """One instance serves one request."""

    path: ClassVar[str]
    request_type: type[R]
    has_named_events: ClassVar[bool] = False  # and then its stream does not end with [DONE]

    def __init__(self, request: R, system: System) -> None:
        self.request = request
        self.system = system

    def count(self) -> int:
        """How many answers it wants, which is known before anything is tokenised."""
        return 1

    def order(self) -> Order:
        raise NotImplementedError

    async def reply(self, job: PendingRequest) -> BaseModel:
        raise NotImplementedError

    def events(self, job: PendingRequest) -> AsyncIterator[BaseModel]:
        raise NotImplementedError


def usage_of(job: PendingRequest) -> CompletionUsage:
    counts = {"prompt_tokens": job.prompt_tokens, "completion_tokens": job.new_tokens}
    counts["total_tokens"] = job.prompt_tokens + job.new_tokens
    details = {"prompt_tokens_details": {"cached_tokens": job.cached_tokens}}
    return CompletionUsage.model_validate(counts | details | editor_usage(job))


def editor_usage(job: PendingRequest) -> dict[str, Any]:
    """What this server adds to OpenAI's counts."""
    outside = job.tokens_outside_window
    return {"actions": job.actions} | ({"tokens_outside_window": outside} if outside else {})


def choice_of(piece: Piece) -> dict[str, Any]:
    """What the choices of chats and of completions have in common."""
    return {"index": piece.index, "finish_reason": piece.finish_reason} | piece.extras
