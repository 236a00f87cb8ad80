"""The one loop that generates: many answers, editors and dials on one backbone.

Memory never depends on edits, so the backbone's states depend on the text alone. It therefore
reads each distinct text once, however many answers have written that text so far.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.backbone import logits_of
from ..model.thinking import Editor
from ..training.forcing import tokens_at_once
from .decoding import Generation, measured
from .texts import Texts

Key = TypeVar("Key", bound=Hashable)

_FREE_PADDING = 4096  # tokens; attending to so few costs less than a second pass would


class Batch:
    """Answers that grow together. An answer's text holds all its tokens but the newest."""

    @torch.no_grad()
    def __init__(self, lm: PreTrainedModel, generations: Sequence[Generation]) -> None:
        """Read the prompts, and give each answer its first token."""
        self.lm = lm
        self.texts = Texts(lm)
        self.rows: dict[Generation, int] = {}  # in `texts`
        by_prompt = _grouped(generations, lambda generation: tuple(generation.prompt_ids))
        editors = self._seat(by_prompt.values(), with_gates=True)
        states = self.texts.start(list(by_prompt), editors)
        self.hidden = states[:, -1:].clone()  # of each text's last token
        for generation in generations:
            if generation.measures_prompt:
                self._measure_prompt(generation, states[self.rows[generation]])
        self._consult_gates()
        self._add_tokens(self.running)

    @property
    def running(self) -> list[Generation]:
        return [generation for generation in self.rows if not generation.is_finished]

    @torch.no_grad()
    def advance(self) -> None:
        """Give each unfinished answer a token. The others leave, and cost nothing more."""
        if running := self.running:
            by_text = _grouped(running, lambda each: (self.rows[each], each.tokens[-1].id))
            parents, newest = zip(*by_text, strict=True)
            self.texts.select(list(parents), self._seat(by_text.values()))
            self.hidden = self.texts.extend(torch.tensor(newest)[:, None])
            self._add_tokens(list(self.rows))

    def finish(self) -> None:
        while self.running:
            self.advance()

    def has_room_for(self, other: "Batch") -> bool:
        """Joined, all texts take the longest one's length, which is allowed to double the cache."""
        joined = (len(self.texts) + len(other.texts)) * max(self.texts.length, other.texts.length)
        real = int(self.texts.mask.sum() + other.texts.mask.sum())
        return self.texts.can_join and joined <= 2 * real + _FREE_PADDING

    def join(self, other: "Batch") -> None:
        self.rows |= {generation: len(self.texts) + row for generation, row in other.rows.items()}
        self.texts.join(other.texts)

    def _seat(
        self, groups: Iterable[list[Generation]], with_gates: bool = False
    ) -> list[set[Editor]]:
        """Give each group a row, and return the editors that have to read each row."""
        groups = list(groups)
        self.rows = {generation: row for row, group in enumerate(groups) for generation in group}
        wanted = [{generation.thinking.editor for generation in group} for group in groups]
        if with_gates:
            for generation, row in self.rows.items():
                wanted[row].add(generation.gate)
        return [{editor for editor in editors if editor} for editors in wanted]

    def _rows_of(self, generations: Sequence[Generation]) -> Tensor:
        return torch.tensor([self.rows[each] for each in generations], device=self.hidden.device)

    def _consult_gates(self) -> None:
        """A request that is not the adapter's task gets an open answer, and not a label."""
        for gate, group in _grouped(self.rows, lambda generation: generation.gate).items():
            if gate:
                is_open = self.texts.is_gate_open(gate, self._rows_of(group)).tolist()
                for generation, is_on_task in zip(group, is_open, strict=True):
                    generation.labels = generation.labels if is_on_task else None

    def _add_tokens(self, generations: Sequence[Generation]) -> None:
        """Each way of thinking edits its own rows, and the head then reads them all together."""
        ordered: list[Generation] = []
        thoughts = []
        for thinking, group in _grouped(generations, lambda each: each.thinking).items():
            rows = [self.rows[generation] for generation in group]
            thoughts.append(self.texts.think_at_end(thinking, rows, self.hidden[rows]))
            ordered += group
        if ordered:
            edited, actions = (torch.cat(each)[:, 0] for each in zip(*thoughts, strict=True))
            outcomes = zip(ordered, self._logits(edited), actions.tolist(), strict=True)
            for generation, (logits, best), count in outcomes:
                generation.add_token(logits, best, count)

    def _measure_prompt(self, generation: Generation, states: Tensor) -> None:
        """Every token of the prompt thinks, as if it had been generated."""
        row = self.rows[generation]
        columns = self.texts.mask[row].nonzero()[:-1, 0] - self.texts.length
        rows = torch.full_like(columns, row)
        edited, actions = self.texts.think(generation.thinking, rows, columns, states[columns])
        following = generation.prompt_ids[1:]
        top = generation.top_logprobs or 0
        generation.prompt_tokens = [
            measured(logits, range(len(logits)), token, count, top)
            for token, (logits, _), count in zip(
                following, self._logits(edited), actions.tolist(), strict=True
            )
        ]

    def _logits(self, states: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Each state's logits and their argmax, without ever holding all the logits."""
        for chunk in states.split(tokens_at_once(self.lm)):
            logits = logits_of(self.lm, chunk)
            yield from zip(logits, logits.argmax(-1).tolist(), strict=True)


def _grouped(
    generations: Iterable[Generation], key: Callable[[Generation], Key]
) -> dict[Key, list[Generation]]:
    groups = defaultdict(list)
    for generation in generations:
        groups[key(generation)].append(generation)
    return groups
