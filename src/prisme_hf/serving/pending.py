"""One request's answers, from the scheduler's queue to pieces of text."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..data.examples import Messages
from ..inference.decoding import Generation
from .errors import CLIENT_LEFT, ApiError, blaming
from .models import Served
from .prompts import require_tokens
from .requests import Request
from .scheduler import Scheduler, Update
from .transcript import Placed, Transcript


class Order(NamedTuple):
    """What an endpoint makes of its request."""

    field: str  # that holds the prompts
    prompts: Sequence[list[int]]
    texts: Sequence[str | Messages | None]  # of the prompts, unless they came as tokens
    limit: int | None
    choices: int = 1  # for each prompt
    top_logprobs: int | None = None
    measures_prompts: bool = False
    hides_thoughts: bool = True
    is_verbatim: bool = False  # the prompts are any text, and not put as the adapter's task is


@dataclass
class Piece:
    """Of one answer: what is new, or else all of it."""

    index: int
    text: str = ""
    tokens: list[Placed] = field(default_factory=list)
    finish_reason: str | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # at the end: probability and evidence


class PendingRequest:
    def __init__(
        self, scheduler: Scheduler, name: str, served: Served, request: Request, order: Order
    ) -> None:
        """Queue the answers. Whatever could be wrong with them has been refused by then."""
        self.scheduler = scheduler
        self.model = name
        self.system = served.system
        self.id = uuid.uuid4().hex
        self.created = int(time.time())
        self.generations = _generations(served, request, order)
        self.first_choices = self.generations[:: order.choices]  # which score their prompts
        self.prompt_tokens = sum(map(len, order.prompts))
        self.tokens_outside_window = sum(map(self.system.tokens_outside_window, order.prompts))
        self.new_tokens = 0
        self.thought_tokens = 0  # among those
        self.actions = 0
        self.first_token_at: float | None = None
        self.status: int | None = None  # once it has ended
        self._numbers = {generation: index for index, generation in enumerate(self.generations)}
        self._unfinished = {
            generation: Transcript(self.system, request.stops, self._marker(generation, order))
            for generation in self.generations
        }
        self._updates = scheduler.submit(self.generations)

    def _marker(self, generation: Generation, order: Order) -> str | None:
        return self.system.thought_end(generation.prompt_ids) if order.hides_thoughts else None

    @property
    def cached_tokens(self) -> int:
        return sum(generation.cached_tokens for generation in self.first_choices)

    async def pieces(self) -> AsyncIterator[Piece]:
        """Of all its answers, as they come. An answer's last piece has a finish reason."""
        while self._unfinished:
            update = await self._updates.get()
            if isinstance(update, ApiError):
                self.end(update.status)
                raise update
            if update.generation in self._unfinished:  # the model may run on past a stop string
                piece = self._piece(update)
                if piece.text or piece.tokens or piece.finish_reason:
                    yield piece
        self.end(200)

    async def answers(self) -> list[Piece]:
        answers = [Piece(index) for index in range(len(self.generations))]
        async for piece in self.pieces():
            answer = answers[piece.index]
            answer.text += piece.text
            answer.tokens += piece.tokens
            answer.finish_reason = piece.finish_reason
            answer.extras = piece.extras
        return answers

    def end(self, status: int = CLIENT_LEFT) -> None:
        """Free its places, and wake whoever still waits for it. Only the first call counts."""
        if self.status is None:
            self.status = status
            self.scheduler.cancel(self.generations)
            self._updates.put_nowait(ApiError("the client left", status=CLIENT_LEFT))

    def _piece(self, update: Update) -> Piece:
        generation, token, is_last = update
        transcript = self._unfinished[generation]
        self.first_token_at = self.first_token_at or time.monotonic()
        has_stopped = is_last and generation.has_stopped
        if token:
            transcript.add(token, is_text=not has_stopped)
            self.new_tokens += 1
            self.actions += token.actions
        if is_last and transcript.awaits_marker and self.system.is_cut_thought(generation):
            transcript.drop_thought()
        piece = Piece(self._numbers[generation], *transcript.release(is_last))
        if is_last or transcript.has_met_stop:
            piece.finish_reason = "stop" if has_stopped or transcript.has_met_stop else "length"
            if has_stopped and generation.probability is not None:
                piece.extras["probability"] = generation.probability
            if is_last and (evidence := self.system.evidence_of(generation)):
                piece.extras |= evidence.as_json()
            self.actions += sum(each.actions for each in generation.prompt_tokens)
            self.thought_tokens += transcript.thought_tokens
            del self._unfinished[generation]
            self.scheduler.cancel([generation])
        return piece


def _generations(served: Served, request: Request, order: Order) -> list[Generation]:
    """Each prompt's choices in turn, which is how OpenAI numbers them."""
    dial = request.dial(served)
    require_tokens(served.system, request.logit_bias, "logit_bias")
    is_task = served.system.only_classifies and not order.is_verbatim

    def ask(prompt_ids: list[int], text: str | Messages | None, choice: int) -> Generation:
        with blaming(order.field):
            generation = replace(
                served.system.ask(prompt_ids, dial, order.limit, is_task),
                sampling=request.sampling(choice),
                top_logprobs=order.top_logprobs,
                measures_prompt=order.measures_prompts and choice == 0,
                cache_key=request.prompt_cache_key,
            )
        if not request.evidence:
            return generation
        if text is None:
            raise ApiError("evidence needs the prompt as text, and not as tokens", "evidence")
        with blaming("evidence"):
            return served.system.with_evidence(generation, text)

    prompts = zip(order.prompts, order.texts, strict=True)
    return [ask(*prompt, choice) for prompt in prompts for choice in range(order.choices)]
