"""A transformers pipeline that answers as `prisme predict` does."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from transformers import Pipeline
from transformers.utils.chat_template_utils import Chat

from ..data.columns import Columns
from ..data.conversations import read_turns
from ..data.examples import Example
from ..data.records import Record
from ..errors import PrismeError, unknown
from ..inference.decoding import Generation, Sampling
from ..inference.engine import Batch
from ..inference.loading import Fast, load_system
from ..inference.prefixes import PrefixCache
from ..inference.system import System
from ..tasks.sources import read_records

_OPTIONS = ["budget", "router", "max_new_tokens", "return_full_text", "evidence"]
_OPTIONS += ["do_sample", "temperature", "top_p"]

Options = dict[str, Any]


def pipeline(
    model: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    fast: Fast = False,
    open_answers: bool = False,
    **options: Any,
) -> "AnswerPipeline":
    """A text-generation pipeline with the prompting, labels and stop tokens of an adapter.

    It takes a text, a conversation, a row with the columns that the adapter was trained on, or many
    of one kind. `options` are defaults for its calls: `batch_size`, `budget`, `router`,
    `max_new_tokens`, `do_sample`, `temperature`, `top_p`, `return_full_text` and `evidence`.
    """
    system = load_system(model, dtype, fast=fast)
    if open_answers:
        system = replace(system, prompting=system.prompting.with_open_answers())
    return AnswerPipeline(system, **options)


class AnswerPipeline(Pipeline):
    """Each input gets `[{"generated_text", "actions", "cut_short"}]`.

    A calibrated model adds `probability`, and the option `evidence` adds `evidence` and `span`.
    """

    def __init__(self, system: System, **options: Any) -> None:
        self.system = system
        self.prefixes = PrefixCache()
        device = None if hasattr(system.model, "hf_device_map") else system.backbone.device
        super().__init__(
            system.model, system.tokenizer, task="text-generation", device=device, **options
        )

    def _sanitize_parameters(self, **options: Any) -> tuple[Options, Options, Options]:
        if others := options.keys() - set(_OPTIONS):
            raise unknown("option", min(others), (*_OPTIONS, "batch_size"))
        shown = {name: options.pop(name) for name in options.keys() & {"return_full_text"}}
        return options, {}, shown

    def preprocess(
        self,
        given: Any,
        budget: int | None = None,
        router: str | None = None,
        max_new_tokens: int | None = None,
        do_sample: bool = False,
        temperature: float = 1,
        top_p: float = 1,
        evidence: bool = False,
    ) -> list[tuple[Any, Generation]]:
        if max_new_tokens is not None and max_new_tokens < 1:
            raise PrismeError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if temperature < 0 or not 0 <= top_p <= 1:
            raise PrismeError("temperature must not be negative, and top_p must be from 0 to 1")
        example = self._example(given)
        ids = self.system.encode(example)
        dial = self.system.dial(router, budget)
        generation = self.system.ask(ids, dial, max_new_tokens, is_task=True)
        if evidence:
            generation = self.system.with_evidence(generation, example.prompt)
        if do_sample:  # `transformers.set_seed` seeds these draws
            draws = random.Random(random.getrandbits(64))
            generation = replace(generation, sampling=Sampling(temperature, top_p, draws=draws))
        return [(given, generation)]

    def _example(self, given: Any) -> Example:
        if isinstance(given, Mapping):
            columns = self.system.prompting.columns(Columns(has_answers=False))
            return columns.to_examples(read_records([dict(given)], columns, "evaluation"))[0]
        if isinstance(given, Chat):
            given = read_turns(Record("the conversation", {"messages": given.messages}), "messages")
        elif not (isinstance(given, str) and given.strip()):
            raise PrismeError(f"a prompt is a text, a conversation or a row, and not {given!r}")
        return Example("", given, "", "the prompt")

    def _forward(self, asked: list[tuple[Any, Generation]]) -> list[tuple[Any, Generation]]:
        Batch(self.system.backbone, [each for _, each in asked], self.prefixes).finish()
        return asked

    def postprocess(
        self, answered: list[tuple[Any, Generation]], return_full_text: bool = False
    ) -> list[dict[str, Any]]:
        ((given, generation),) = answered
        written = self.system.answer_of(generation)
        text: Any = written.strip()
        if return_full_text and isinstance(given, Chat):
            text = [*given.messages, {"role": "assistant", "content": text}]
        elif return_full_text and isinstance(given, str):
            text = given + written
        actions = sum(token.actions for token in generation.tokens)
        answer = {"generated_text": text, "actions": actions}
        answer["cut_short"] = not generation.has_stopped
        if evidence := self.system.evidence_of(generation):
            answer |= evidence.as_json()
        chance = generation.probability
        return [answer if chance is None else answer | {"probability": chance}]

    def get_iterator(
        self, inputs: Iterable[Any], _workers: int, batch_size: int, *options: Options
    ) -> Iterator[list[dict[str, Any]]]:
        """The engine does its own padding, so batches are not collated."""
        asking, _, showing = options
        remaining = iter(inputs)
        while some := list(islice(remaining, batch_size)):
            asked = [pair for given in some for pair in self.preprocess(given, **asking)]
            for pair in self.forward(asked):
                yield self.postprocess([pair], **showing)
