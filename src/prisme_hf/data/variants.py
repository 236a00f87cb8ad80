"""A task's conversations as a real chat would have them: after other turns, or in other words.

Training data seldom has these, and a model that has met its task only as a first message fails at
it anywhere else. The system prompts are model-written.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from random import Random

from transformers import PreTrainedTokenizerBase

from ..errors import PrismeError
from .examples import Example, Messages
from .generated_negatives import REQUESTS, packaged_lines
from .prompting import Prompting
from .rows import TokenRows

_WITH_SYSTEM_PROMPT = 0.3  # of the conversations that have none of their own
_WITH_EARLIER_TURN = 0.4
_OF_THE_TASK = 0.6  # of the earlier turns; the rest are other requests
_GATE_ROWS = 64  # of each kind that only the gate sees
_LATER_ANSWER_CHARACTERS = 40  # further on, an answer is the task's whatever was asked
_EARLIER_TURN_CHARACTERS = 500  # before another request, where the gate sees only its end
_WORDING_SHARE = 0.5  # a word that so many of the requests have is part of their wording


@dataclass
class Variants:
    """Plain prompts have none, and neither have conversations of several turns."""

    task: Sequence[Example]  # those for training
    requests: TokenRows  # others than the task's, with the backbone's answers
    prompting: Prompting
    tokenizer: PreTrainedTokenizerBase
    context: int | None

    def with_openings(self, examples: Sequence[Example]) -> TokenRows:
        """A row for each example, in order. Over half follow a system prompt or an earlier turn."""
        return self._encode([self._opened(example) for example in examples], examples)

    def other_requests(self) -> TokenRows:
        """For the gate to shut on: as first turns, after a system prompt, and after the task.

        After a turn of the task, a backbone tends to answer anything in the task's manner. So those
        rows have the task's answers, and the gate has only the request to go by.
        """
        if not self._task_turns:
            return self.requests
        draws = Random(0)
        others = draws.sample(self._others, min(_GATE_ROWS, len(self._others)))
        later = []
        for number, other in enumerate(others):
            if number % 4 == 0:
                later.append(_after(draws.choice(self._system_prompts), other))
            else:
                answer = draws.choice(self._task_turns).answer[:_LATER_ANSWER_CHARACTERS]
                earlier = [
                    turn | {"content": turn["content"][-_EARLIER_TURN_CHARACTERS:]}
                    for turn in _exchange(draws.choice(self._task_turns))
                ]
                later.append(_after(earlier, replace(other, answer=answer)))
        fitting = self._encode(later, others)
        return self.requests + fitting[(fitting.lengths <= (self.context or math.inf)).nonzero()[0]]

    def reworded(self) -> TokenRows | None:
        """For the gate to open on, or it would know the task by one wording.

        Each loses half of the words that most requests share, and its lines are shuffled. That may
        spoil its sense, so no editor learns from it.
        """
        texts = [example.turns()[-1]["content"] for example in self._task_turns]
        counts = Counter(word for text in texts for word in set(text.split()))
        wording = sorted(word for word in counts if counts[word] >= _WORDING_SHARE * len(texts))
        draws = Random(0)
        examples = self._task_turns[:_GATE_ROWS]
        reworded = []
        for example in examples:
            *system, request = example.turns()
            dropped = set(draws.sample(wording, len(wording) // 2))
            lines = [
                " ".join(word for word in line.split() if word not in dropped)
                for line in request["content"].splitlines()
            ]
            draws.shuffle(lines)
            content = draws.choice((" ", "\n", ": ")).join(filter(None, lines))
            reworded.append(replace(example, prompt=[*system, request | {"content": content}]))
        return self._encode(reworded, examples) if examples else None

    def _opened(self, example: Example) -> Example:
        if not (self._task_turns and _is_first_turn(example)):
            return example
        # Seeded by content, so that an example gets the same opening in every part that has it.
        draws = Random(repr((example.prompt, example.answer)))
        if len(example.turns()) == 1 and draws.random() < _WITH_SYSTEM_PROMPT:
            example = _after(draws.choice(self._system_prompts), example)
        if draws.random() < _WITH_EARLIER_TURN:
            pool = self._task_turns if draws.random() < _OF_THE_TASK else self._others
            earlier = draws.choice(pool)
            if earlier.turns()[-1] != example.turns()[-1]:  # or the answer would be given away
                example = _after(_exchange(earlier), example)
        return example

    def _encode(self, variants: Sequence[Example], originals: Sequence[Example]) -> TokenRows:
        """An original stands in for a variant that would not fit the model's context."""
        rows = self.prompting.encode(self.tokenizer, variants)
        if (fits := rows.lengths <= (self.context or math.inf)).all():
            return rows
        choices = zip(variants, originals, fits, strict=True)
        chosen = [variant if does_fit else original for variant, original, does_fit in choices]
        return self.prompting.encode(self.tokenizer, chosen)

    @cached_property
    def _task_turns(self) -> list[Example]:
        """The task's conversations that could be an earlier turn of another."""
        is_conversation = self.prompting.chat or self.prompting.script
        if not (is_conversation and self._template_takes(_exchange(self._others[0]))):
            return []
        return [e for e in self.task if _is_first_turn(e) and not (e.tools or e.answer_fields)]

    @cached_property
    def _others(self) -> list[Example]:
        stops = self.prompting.stop_token_ids
        examples = []
        for request, answer_ids in zip(
            packaged_lines(REQUESTS), self.requests.answers(), strict=False
        ):
            ids = takewhile(lambda token: token not in stops, answer_ids)
            answer = self.tokenizer.decode(list(ids), skip_special_tokens=True)
            examples.append(Example("", request, answer, REQUESTS))
        return examples

    @cached_property
    def _system_prompts(self) -> list[Messages]:
        """Each as an opening. For a chat template that refuses them, one that is empty."""
        texts = packaged_lines("system_prompts.txt")
        openings = [[{"role": "system", "content": text}] for text in texts]
        return openings if self._template_takes(openings[0]) else [[]]

    def _template_takes(self, opening: Messages) -> bool:
        try:
            self.prompting.encode_asked(self.tokenizer, _after(opening, self._others[0]))
        except PrismeError:
            return False
        return True


def _is_first_turn(example: Example) -> bool:
    roles = [turn["role"] for turn in example.turns()]
    return bool(example.prompt) and roles in (["user"], ["system", "user"])


def _after(opening: Messages, example: Example) -> Example:
    """The opening goes just before the request, and so after any system prompt."""
    *before, request = example.turns()
    return replace(example, prompt=[*before, *opening, request])


def _exchange(example: Example) -> Messages:
    """Without its system prompt, under which any request might be the task's."""
    return [example.turns()[-1], example.answer_turn()]
