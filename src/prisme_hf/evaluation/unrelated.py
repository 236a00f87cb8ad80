"""Answers to requests that are not the task's, which an adapter should leave as they were.

The requests are model-written: ten each of twenty kinds, none of which the gate trains against.
The kinds take turns, so the start of the list is as varied as the whole.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from ..data.generated_negatives import packaged_lines, request_prompts
from ..inference.decoding import Generation
from ..inference.engine import Batch
from ..inference.system import System
from ..ranks import map_shared

REQUESTS = 200
ANSWER_TOKENS = 8
_BATCH_REQUESTS = 50

Answers = list[list[int]]  # the tokens of each


def answer_unrelated(systems: Sequence[System], count: int = REQUESTS) -> list[Answers]:
    """Each one's greedy answers to the first requests, asked in the task's form."""
    first = systems[0]
    requests = packaged_lines("unrelated_requests.txt")[:count]
    prompts = request_prompts(
        requests, first.backbone, first.tokenizer, first.prompting, ANSWER_TOKENS
    )
    return answer_prompts(systems, prompts)


def answer_prompts(systems: Sequence[System], prompts: Sequence[list[int]]) -> list[Answers]:
    """The systems share a backbone and its passes."""

    def answer(start: int) -> list[Answers]:
        batch = prompts[start : start + _BATCH_REQUESTS]
        generations = [[_ask(system, prompt) for prompt in batch] for system in systems]
        Batch(systems[0].backbone, list(chain(*generations))).finish()
        return [[generation.ids for generation in own] for own in generations]

    batches = map_shared(answer, range(0, len(prompts), _BATCH_REQUESTS))
    return [list(chain(*own)) for own in zip(*batches, strict=True)]


def count_unchanged(answers: Answers, backbones: Answers) -> int:
    return sum(own == theirs for own, theirs in zip(answers, backbones, strict=True))


def _ask(system: System, prompt_ids: list[int]) -> Generation:
    """An editor's gate decides whether it must give a label. Held to them, no rival could pass."""
    generation = system.ask(prompt_ids, system.dial(), ANSWER_TOKENS)
    return generation if system.thinks else replace(generation, labels=None)
