"""`/v1/completions`, which with `echo` and `logprobs` also scores a given text."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from openai.types import Completion

from ...scoring.decoding import Generation, Token
from .endpoint import Endpoint, choice_of, usage_of
from .job import Job, Order, Piece
from .prompts import completion_ids
from .requests import CompletionRequest
from .transcript import Placed, Transcript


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
        return Order(
            "prompt",
            [completion_ids(self.system, prompt, is_scored) for prompt in self.prompts],
            request.max_tokens,
            request.n,
            request.logprobs,
            measures_prompts=is_scored,
            hides_thoughts=False,
        )

    async def reply(self, job: Job) -> Completion:
        choices = [self._choice(job, answer, is_first=True) for answer in await job.answers()]
        return _completion(job, choices=choices, usage=usage_of(job))

    async def events(self, job: Job) -> AsyncIterator[Completion]:
        begun: set[int] = set()
        async for piece in job.pieces():
            yield _completion(job, choices=[self._choice(job, piece, piece.index not in begun)])
            begun.add(piece.index)
        if self.request.stream_options.include_usage:
            yield _completion(job, choices=[], usage=usage_of(job))

    def _choice(self, job: Job, piece: Piece, is_first: bool) -> dict[str, Any]:
        is_echoed = self.request.echo and is_first
        text = self._prompt_text(piece.index) + piece.text if is_echoed else piece.text
        if self.request.logprobs is None:
            return choice_of(piece) | {"text": text, "logprobs": None}
        start = len(self._prompt_text(piece.index))
        tokens = [Placed(token, start + offset) for token, offset in piece.tokens]
        if is_echoed:
            tokens = self._prompt_tokens(job.generations[piece.index], start) + tokens
        logprobs: dict[str, list[Any]] = {
            "tokens": [self.system.decode([token.id]) for token, _ in tokens],
            "token_logprobs": [token.logprob for token, _ in tokens],
            "top_logprobs": [self._likeliest(token) for token, _ in tokens],
            "text_offset": [offset for _, offset in tokens],
        }
        if is_echoed:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return choice_of(piece) | {"text": text, "logprobs": logprobs}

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


def _completion(job: Job, **fields: Any) -> Completion:
    """Not validated: the package's types forbid the nulls of a stream and of an echo."""
    return Completion.construct(
        id=f"cmpl-{job.id}",
        object="text_completion",
        created=job.created,
        model=job.model,
        **fields,
    )
