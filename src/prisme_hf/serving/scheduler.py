"""Continuous batching: between two tokens, finished answers leave and waiting ones join.

Everything here happens on the event loop, and only the model's work on another thread. So nothing
needs a lock.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from transformers import PreTrainedModel

from ..inference.decoding import Generation, Token
from ..inference.engine import Batch
from ..inference.prefixes import DEFAULT_MEGABYTES, PrefixCache
from ..training.teacher_forcing import batch_tokens
from .errors import ApiError

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Capacity(NamedTuple):
    answers: int  # that are generated at once
    tokens: int  # no answer starts while the running ones hold so many
    waiting: int
    prefix_megabytes: int = DEFAULT_MEGABYTES


class Update(NamedTuple):
    generation: Generation
    token: Token | None  # None if only its prompt was wanted
    is_last: bool


Updates = asyncio.Queue[Update | ApiError]


class Scheduler:
    def __init__(self, lm: PreTrainedModel, capacity: Capacity) -> None:
        self.lm = lm
        self.capacity = capacity
        self.waiting: deque[Generation] = deque()
        self.prefixes = (
            PrefixCache(capacity.prefix_megabytes) if capacity.prefix_megabytes else None
        )
        self._batch = Batch(lm)
        self._listeners: dict[Generation, Updates] = {}
        self._has_work = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "model")

    @property
    def running(self) -> int:
        return len(self._listeners) - len(self.waiting)

    def require_room(self, answers: int) -> None:
        most = self.capacity.waiting
        if answers > most:
            raise ApiError(f"{answers} answers are wanted, and a request may have {most}", "n")
        if len(self.waiting) + answers > most:
            raise ApiError("the server's queue is full; try again shortly", status=429)

    def submit(self, generations: Sequence[Generation]) -> Updates:
        """One request's answers. Their progress arrives in the queue."""
        updates: Updates = asyncio.Queue()
        self._listeners |= dict.fromkeys(generations, updates)
        self.waiting += generations
        self._has_work.set()
        return updates

    def cancel(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            generation.is_cancelled = True
            self._listeners.pop(generation, None)
        self.waiting = deque(each for each in self.waiting if not each.is_cancelled)

    async def run(self) -> None:
        while await self._has_work.wait():
            if running := self._batch.running:
                with self._failing_together(running):
                    await self._compute(self._batch.advance)
                    self._report(running)
            if newcomers := self._take_waiting():
                await self._start(newcomers)
            elif not self._batch.running:
                self._batch = Batch(self.lm)  # which frees the last answers' caches
                self._has_work.clear()

    async def _start(self, generations: Sequence[Generation]) -> None:
        """Prompts are read apart from the running answers, which a failure then cannot harm."""
        with self._failing_together(generations):
            new = await self._compute(partial(Batch, self.lm, generations, self.prefixes))
            self._report(generations)
            with self._failing_together(self._batch.running + new.running):
                await self._compute(partial(self._batch.join, new))

    def _take_waiting(self) -> list[Generation]:
        """The oldest that fit; and few enough that reading them holds up the others briefly."""
        running = self._batch.running
        held = sum(len(each.prompt_ids) + len(each.tokens) for each in running)
        places = self.capacity.answers - len(running)
        taken: list[Generation] = []
        longest = 0
        while self.waiting and len(taken) < places and held < self.capacity.tokens:
            length = len(self.waiting[0].prompt_ids)
            longest = max(longest, length)
            if taken and longest * (len(taken) + 1) > batch_tokens(self.lm):
                break
            taken.append(self.waiting.popleft())
            held += length
        return taken

    async def _compute(self, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, torch.inference_mode()(work))

    def _report(self, generations: Sequence[Generation]) -> None:
        for generation in generations:
            if updates := self._listeners.get(generation):
                token = generation.tokens[-1] if generation.tokens else None
                updates.put_nowait(Update(generation, token, generation.is_finished))
                if generation.is_finished:
                    del self._listeners[generation]

    @contextmanager
    def _failing_together(self, generations: Sequence[Generation]) -> Iterator[None]:
        """If the model fails, as for want of memory, these answers end and the server goes on."""
        try:
            yield
        except Exception as error:
            logger.exception("the model failed")
            failure = ApiError(f"the model failed ({type(error).__name__})", status=500)
            for generation in generations:
                if updates := self._listeners.get(generation):
                    updates.put_nowait(failure)
            self.cancel(generations)
