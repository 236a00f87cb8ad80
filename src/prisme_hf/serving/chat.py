"""`/v1/chat/completions`."""

from collections.abc import AsyncIterator
from typing import Any

from openai.types.chat import ChatCompletion, ChatCompletionChunk

from .endpoint import Endpoint, choice_of, usage_of
from .errors import ApiError
from .pending import Order, PendingRequest, Piece
from .prompts import read_conversation
from .requests import ChatRequest


class Chat(Endpoint[ChatRequest]):
    path = "/v1/chat/completions"
    request_type = ChatRequest

    def count(self) -> int:
        return self.request.n

    def order(self) -> Order:
        request = self.request
        limit = request.max_completion_tokens or request.max_tokens
        if request.max_tokens not in (None, limit):
            raise ApiError("it differs from max_completion_tokens; give only one", "max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("it needs logprobs to be true", "top_logprobs")
        options = request.chat_template_kwargs
        turns, prompt = read_conversation(self.system, "messages", request.messages, options)
        top_logprobs = request.top_logprobs if request.logprobs else None
        return Order("messages", [prompt], [turns], limit, request.n, top_logprobs)

    async def reply(self, job: PendingRequest) -> ChatCompletion:
        choices = [
            self._choice(answer) | {"message": {"role": "assistant", "content": answer.text}}
            for answer in await job.answers()
        ]
        fields = {"choices": choices, "usage": usage_of(job), "metadata": self.request.metadata}
        return ChatCompletion.model_validate(_heading(job, "chat.completion") | fields)

    async def events(self, job: PendingRequest) -> AsyncIterator[ChatCompletionChunk]:
        def chunk(**fields: Any) -> ChatCompletionChunk:
            heading = _heading(job, "chat.completion.chunk")
            return ChatCompletionChunk.model_validate(heading | fields)

        for index in range(self.request.n):
            opening = {"delta": {"role": "assistant", "content": ""}}
            yield chunk(choices=[choice_of(Piece(index)) | opening])
        async for piece in job.pieces():
            yield chunk(choices=[self._choice(piece) | {"delta": {"content": piece.text}}])
        if self.request.stream_options.include_usage:
            yield chunk(choices=[], usage=usage_of(job))

    def _choice(self, piece: Piece) -> dict[str, Any]:
        if not self.request.logprobs:
            return choice_of(piece) | {"logprobs": None}
        content = [
            self._logprob(token.id, token.logprob)
            | {"top_logprobs": [self._logprob(*other) for other in token.likeliest]}
            for token, _ in piece.tokens
            if token.id not in self.system.prompting.stop_token_ids
        ]
        return choice_of(piece) | {"logprobs": {"content": content}}

    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        text = self.system.decode([token])
        is_whole = "\ufffd" not in text  # part of a character decodes to that
        encoded = list(text.encode()) if is_whole else None
        return {"token": text, "logprob": logprob, "bytes": encoded}


def _heading(job: PendingRequest, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{job.id}", "object": kind, "created": job.created, "model": job.model}
