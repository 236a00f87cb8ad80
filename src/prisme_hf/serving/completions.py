"""`/v1/completions`, which with `echo` and `logprobs` also scores a given text."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from typing import Any

from openai.types import Completion

from ..inference.decoding import Generation, Token
from .endpoint import Endpoint, choice_of, usage_of
from .errors import ApiError
from .pending import Order, PendingRequest, Piece
from .prompts import completion_ids
from .requests import CompletionRequest
from .transcript import Placed, Transcript

MAX_ECHOED_LOGPROBS = 1_000_000  # in a reply with several choices


class Completions(Endpoint[CompletionRequest]):
    path = "/v1/completions"
    request_type = CompletionRequest

    @property
    def prompts(self) -> Sequence[Any]:
        """Each is a text or a list of token ids."""
        prompt = self.request.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def count(self) -> int:
        return len(self.prompts) * self.request.n

    def order(self) -> Order:
        request = self.request
        is_scored = request.echo and request.logprobs is not None
        prompts = [completion_ids(self.system, prompt, is_scored) for prompt in self.prompts]
        entries = request.n * sum(map(len, prompts)) * (1 + (request.logprobs or 0))
        if is_scored and request.n > 1 and entries > MAX_ECHOED_LOGPROBS:
            problem = f"the choices would echo {entries:,} logprobs, over {MAX_ECHOED_LOGPROBS:,}"
            raise ApiError(f"{problem}; they are the same in each, so score with n=1", "n")
        return Order(
            "prompt",
            prompts,
            [prompt if isinstance(prompt, str) else None for prompt in self.prompts],
            request.max_tokens,
            request.n,
            request.logprobs,
            measures_prompts=is_scored,
            hides_thoughts=False,
            is_verbatim=is_scored,
        )

    async def reply(self, job: PendingRequest) -> Completion:
        answers = await job.answers()

        def build() -> Completion:
            choices = [self._choice(job, answer, is_first=True) for answer in answers]
            return _completion(job, choices, usage=usage_of(job))

        return await asyncio.to_thread(build)  # an echo of a long prompt would hold up all others

    async def events(self, job: PendingRequest) -> AsyncIterator[Completion]:
        begun: set[int] = set()
        async for piece in job.pieces():
            if self.request.echo and piece.index not in begun:
                choice = await asyncio.to_thread(self._choice, job, piece, is_first=True)
            else:
                choice = self._choice(job, piece, is_first=False)
            yield _completion(job, [choice])
            begun.add(piece.index)
        if self.request.stream_options.include_usage:
            yield _completion(job, [], usage=usage_of(job))

    def _choice(self, job: PendingRequest, piece: Piece, is_first: bool) -> dict[str, Any]:
        is_echoed = self.request.echo and is_first
        text = self._prompt_text(piece.index) + piece.text if is_echoed else piece.text
        if self.request.logprobs is None:
            return choice_of(piece) | {"text": text, "logprobs": None}
        start = len(self._prompt_text(piece.index))
        tokens = [Placed(token, start + offset) for token, offset in piece.tokens]
        logprobs = self._logprobs(tokens)
        if is_echoed:
            echo = self._echo(job.first_choices[piece.index // self.request.n], start)
            logprobs = {name: echo[name] + own for name, own in logprobs.items()}
        return choice_of(piece) | {"text": text, "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[Placed]) -> dict[str, list[Any]]:
        return {
            "tokens": [self.system.decode([token.id]) for token, _ in tokens],
            "token_logprobs": [token.logprob for token, _ in tokens],
            "top_logprobs": [self._likeliest(token) for token, _ in tokens],
            "text_offset": [offset for _, offset in tokens],
        }

    @cached_property
    def _echoes(self) -> dict[Generation, dict[str, list[Any]]]:
        return {}

    def _echo(self, scorer: Generation, length: int) -> dict[str, list[Any]]:
        """A prompt's logprobs, which all its choices share."""
        if scorer not in self._echoes:
            self._echoes[scorer] = echo = self._logprobs(self._prompt_tokens(scorer, length))
            echo["token_logprobs"][0] = echo["top_logprobs"][0] = None  # nothing predicts the first
        return self._echoes[scorer]

    def _prompt_text(self, index: int) -> str:
        prompt = self.prompts[index // self.request.n]
        return prompt if isinstance(prompt, str) else self.system.decode(prompt)

    def _prompt_tokens(self, generation: Generation, length: int) -> list[Placed]:
        transcript = Transcript(self.system)
        tokens = []
        for token in (Token(generation.prompt_ids[0], 0), *generation.prompt_tokens):
            transcript.add(token)
            tokens += transcript.release(is_last=False)[1]
        added = max(0, transcript.length - length)  # what the tokenizer put first, such as <s>
        return [Placed(token, max(0, offset - added)) for token, offset in tokens]

    def _likeliest(self, token: Token) -> dict[str, float]:
        """The token itself is always among them. Of two that read alike, the likelier stays."""
        likeliest: dict[str, float] = {}
        for other, logprob in (*token.likeliest, (token.id, token.logprob)):
            likeliest.setdefault(self.system.decode([other]), logprob)
        return likeliest


def _completion(job: PendingRequest, choices: list[dict[str, Any]], **fields: Any) -> Completion:
    """Not validated: the package's types forbid the nulls of a stream and of an echo."""
    completion = Completion.construct(
        id=f"cmpl-{job.id}",
        object="text_completion",
        created=job.created,
        model=job.model,
        **fields,
    )
    return completion.model_copy(update={"choices": choices})  # `construct` would walk each token
