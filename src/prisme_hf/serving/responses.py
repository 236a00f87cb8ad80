"""`/v1/responses`, for text. Nothing is stored, so a client sends the whole conversation."""

from collections.abc import AsyncIterator
from dataclasses import replace
from itertools import count
from typing import Any

from openai import BaseModel
from openai.types import responses as types

from .endpoint import Endpoint, editor_usage
from .pending import Order, PendingRequest, Piece
from .prompts import read_conversation
from .requests import ResponseRequest


class Responses(Endpoint[ResponseRequest]):
    path = "/v1/responses"
    request_type = ResponseRequest
    has_named_events = True

    def order(self) -> Order:
        request = self.request
        given = request.input
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if request.instructions:
            messages = [{"role": "system", "content": request.instructions}, *messages]
        turns, prompt = read_conversation(
            self.system, "input", messages, request.chat_template_kwargs
        )
        return Order("input", [prompt], [turns], request.max_output_tokens)

    async def reply(self, job: PendingRequest) -> types.Response:
        (answer,) = await job.answers()
        return self._response(job, answer)

    async def events(self, job: PendingRequest) -> AsyncIterator[BaseModel]:
        numbers = count()

        def event(kind: type[BaseModel], name: str, **fields: Any) -> BaseModel:
            heading = {"type": f"response.{name}", "sequence_number": next(numbers)}
            return kind.model_validate(heading | fields)

        item: dict[str, Any] = {"output_index": 0}
        part = item | {"item_id": f"msg_{job.id}", "content_index": 0}
        text = part | {"logprobs": []}
        begun = self._response(job, None)
        yield event(types.ResponseCreatedEvent, "created", response=begun)
        yield event(types.ResponseInProgressEvent, "in_progress", response=begun)
        empty = _message(job, None)
        yield event(types.ResponseOutputItemAddedEvent, "output_item.added", item=empty, **item)
        yield event(
            types.ResponseContentPartAddedEvent, "content_part.added", part=_part(""), **part
        )
        whole = ""
        async for piece in job.pieces():
            whole += piece.text
            if piece.text:
                yield event(
                    types.ResponseTextDeltaEvent, "output_text.delta", delta=piece.text, **text
                )
        answer = replace(piece, text=whole)
        yield event(types.ResponseTextDoneEvent, "output_text.done", text=whole, **text)
        yield event(
            types.ResponseContentPartDoneEvent, "content_part.done", part=_part(whole), **part
        )
        message = _message(job, answer)
        yield event(types.ResponseOutputItemDoneEvent, "output_item.done", item=message, **item)
        status = _status(answer)
        ending = (
            types.ResponseCompletedEvent if status == "completed" else types.ResponseIncompleteEvent
        )
        yield event(ending, status, response=self._response(job, answer))

    def _response(self, job: PendingRequest, answer: Piece | None) -> types.Response:
        """`answer` is None while it is still to come."""
        settings = {"instructions", "max_output_tokens", "metadata", "temperature", "top_p"}
        settings |= {"parallel_tool_calls", "tool_choice"}
        is_cut = _status(answer) == "incomplete"
        return types.Response.model_validate(
            {
                "id": f"resp_{job.id}",
                "object": "response",
                "created_at": job.created,
                "model": job.model,
                "status": _status(answer),
                "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
                "error": None,
                "output": [_message(job, answer)] if answer else [],
                "usage": _usage(job) if answer else None,
                "tools": [],
                **self.request.model_dump(include=settings),
            }
        )


def _status(answer: Piece | None) -> str:
    if answer is None:
        return "in_progress"
    return "completed" if answer.finish_reason == "stop" else "incomplete"


def _message(job: PendingRequest, answer: Piece | None) -> dict[str, Any]:
    message = {"id": f"msg_{job.id}", "type": "message", "role": "assistant"}
    content = [_part(answer.text) | answer.extras] if answer else []
    return message | {"status": _status(answer), "content": content}


def _part(text: str) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": []}


def _usage(job: PendingRequest) -> dict[str, Any]:
    return {
        "input_tokens": job.prompt_tokens,
        "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": job.new_tokens,
        "output_tokens_details": {"reasoning_tokens": job.thought_tokens},
        "total_tokens": job.prompt_tokens + job.new_tokens,
    } | editor_usage(job)
