"""The one loop that generates: many answers, editors and dials on one backbone.

Memory never depends on edits, so the backbone's states depend on the text alone. It therefore
reads each distinct text once, however many answers have written that text so far.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..model.backbone import logits_of
from ..model.routers import Router
from ..model.thinking import Editor
from ..products import quick_products
from ..training.teacher_forcing import tokens_at_once
from .decoding import Generation, measured
from .occlusion import sentence_weights
from .padding import is_long, takes_padding
from .prefill import Pass, Prompt, prefill
from .prefixes import PrefixCache

Key = TypeVar("Key", bound=Hashable)

_FEW_ANSWERS = 4  # a job of more is bound by the backbone, and would not repay tracing the editor
_FREE_PADDING = 4096  # tokens; attending to so few costs less than a second pass would


class Batch:
    """Answers that grow together, in as few groups as their lengths and the backbone allow."""

    @torch.no_grad()
    def __init__(
        self,
        lm: PreTrainedModel,
        generations: Sequence[Generation] = (),
        prefixes: PrefixCache | None = None,
    ) -> None:
        """Read the prompts, and give each answer its first token."""
        self.lm = lm
        self.groups = _read(lm, generations, prefixes)

    @property
    def running(self) -> list[Generation]:
        return [generation for group in self.groups for generation in group.running]

    @torch.no_grad()
    def advance(self) -> None:
        """Give each unfinished answer a token. The others leave, and cost nothing more."""
        outgrown = [each for group in self.groups for each in group.release_outgrown()]
        self.groups = [group for group in self.groups if group.running]
        for group in self.groups:
            group.advance()
        if outgrown:
            self.groups = _merged(self.groups + _read(self.lm, outgrown, None))

    def finish(self) -> None:
        while self.running:
            self.advance()

    def join(self, other: "Batch") -> None:
        self.groups = _merged([group for group in self.groups + other.groups if group.running])


def _read(
    lm: PreTrainedModel, generations: Sequence[Generation], prefixes: PrefixCache | None
) -> list["Group"]:
    """Read each answer's text so far, and add a token to it."""
    by_text = _grouped(generations, lambda each: (each.cache_key, *each.prompt_ids, *each.ids))
    writers = list(by_text.values())
    prompts = [
        Prompt(own[0].prompt_ids + own[0].ids, _editors_of(own, with_gates=True), own[0].cache_key)
        for own in writers
    ]
    passes = prefill(lm, prompts, prefixes)
    groups = _merged([Group(each, [writers[n] for n in each.numbers]) for each in passes])
    for group in groups:
        group.texts.may_trace = len(generations) <= _FEW_ANSWERS
        group.add_tokens(group.running)
    return groups


def _merged(groups: Sequence["Group"]) -> list["Group"]:
    merging: list[list[Group]] = []
    for group in groups:
        if host := next((host for host in merging if _fit_together([*host, group])), None):
            host.append(group)
        else:
            merging.append([group])
    for first, *others in merging:
        if others:
            first.join(others)
    return [first for first, *_ in merging]


def _fit_together(groups: Sequence["Group"]) -> bool:
    """Joined, all texts take the longest one's length, which is allowed to double the cache."""
    lengths = {group.texts.length for group in groups}
    joined = sum(len(group.texts) for group in groups) * max(lengths)
    real = sum(int(group.texts.mask.sum()) for group in groups)
    return (
        groups[0].texts.is_by_position
        and groups[0].is_long == groups[-1].is_long
        and (len(lengths) == 1 or takes_padding(groups[0].lm))
        and joined <= 2 * real + _FREE_PADDING
    )


def _editors_of(generations: Sequence[Generation], with_gates: bool = False) -> set[Editor]:
    editors = {generation.thinking.editor for generation in generations}
    editors |= {generation.gate for generation in generations if with_gates}
    return {editor for editor in editors if editor}


class Group:
    """Answers that share each pass. An answer's text holds all its tokens but the newest."""

    def __init__(self, read: Pass, writers: Sequence[list[Generation]]) -> None:
        """`writers` are the answers of each text."""
        self.texts = read.texts
        self.lm = read.texts.lm
        self.is_long = is_long(self.lm, read.texts.length)
        self.sequences = {
            generation: sequence for sequence, own in enumerate(writers) for generation in own
        }
        self.hidden = torch.stack([states[-1:] for states in read.states])  # of each last token
        new = [generation for generation in self.sequences if not generation.tokens]
        for generation in new:
            generation.cached_tokens = read.cached_tokens
            if generation.measures_prompt:
                self._measure_prompt(generation, read.states[self.sequences[generation]])
        self._consult_gates(new)

    @property
    def running(self) -> list[Generation]:
        return [generation for generation in self.sequences if not generation.is_finished]

    def release_outgrown(self) -> list[Generation]:
        """Those that pass LongRoPE's threshold must be read again, as `generate` reads them."""
        if self.is_long or not is_long(self.lm, self.texts.length + 1):
            return []
        outgrown = [g for g in self.running if is_long(self.lm, len(g.prompt_ids) + len(g.tokens))]
        for generation in outgrown:
            del self.sequences[generation]
        return outgrown

    def advance(self) -> None:
        by_text = _grouped(self.running, lambda each: (self.sequences[each], each.tokens[-1].id))
        parents, newest = zip(*by_text, strict=True)
        self.sequences = {
            each: sequence for sequence, own in enumerate(by_text.values()) for each in own
        }
        self.texts.select(list(parents), list(map(_editors_of, by_text.values())))
        self.hidden = self.texts.extend(torch.tensor(newest)[:, None])
        self.add_tokens(list(self.sequences))

    def join(self, others: Sequence["Group"]) -> None:
        first = len(self.texts)
        for other in others:
            self.sequences |= {
                generation: first + sequence for generation, sequence in other.sequences.items()
            }
            first += len(other.texts)
        self.hidden = torch.cat([group.hidden for group in (self, *others)])
        self.texts.join([other.texts for other in others])

    def _sequences_of(self, generations: Sequence[Generation]) -> Tensor:
        return torch.tensor(
            [self.sequences[each] for each in generations], device=self.hidden.device
        )

    def _consult_gates(self, generations: Sequence[Generation]) -> None:
        """A request that is not the adapter's task gets an open answer, and not a label."""
        for gate, group in _grouped(generations, lambda generation: generation.gate).items():
            if gate:
                is_open = self.texts.is_gate_open(gate, self._sequences_of(group)).tolist()
                for generation, is_on_task in zip(group, is_open, strict=True):
                    if not is_on_task:
                        generation.labels = generation.scaling = None

    def add_tokens(self, generations: Sequence[Generation]) -> None:
        """Each way of thinking edits its own sequences, and the head reads them all together."""
        ordered: list[Generation] = []
        thoughts = []
        for thinking, group in _grouped(generations, lambda each: each.thinking).items():
            sequences = [self.sequences[generation] for generation in group]
            thoughts.append(self.texts.think_at_end(thinking, sequences, self.hidden[sequences]))
            ordered += group
        if ordered:
            edited, actions = (torch.cat(each)[:, 0] for each in zip(*thoughts, strict=True))
            outcomes = zip(ordered, self._logits(edited), actions.tolist(), strict=True)
            for generation, (logits, best), count in outcomes:
                generation.add_token(logits, best, count)
                if generation.split_prompt:
                    self._weigh_sentences(generation, generation.split_prompt.tokens)

    def _weigh_sentences(self, generation: Generation, sentences: list[range]) -> None:
        """Once the answer is finished. Every variant of the text gets the most actions it took."""
        sequence = self.sequences[generation]
        generation.note_choice(self.hidden[sequence, 0])
        editor = generation.thinking.editor
        if generation.is_finished and editor and generation.choices:
            memory = self.texts.memory_of(editor, sequence)
            router = Router(editor, partial(logits_of, self.lm))
            budget = max(token.actions for token in generation.tokens)
            choices = generation.choices
            generation.weights = sentence_weights(memory, choices, sentences, router, budget)

    def _measure_prompt(self, generation: Generation, states: Tensor) -> None:
        """Every token of the prompt thinks, as if it had been generated."""
        sequence = self.sequences[generation]
        positions = self.texts.mask[sequence].nonzero()[:-1, 0] - self.texts.length
        sequences = torch.full_like(positions, sequence)
        edited, actions = self.texts.think(generation.thinking, sequences, positions, states[:-1])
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
            with quick_products(len(chunk)):
                logits = logits_of(self.lm, chunk)
            yield from zip(logits, logits.argmax(-1).tolist(), strict=True)


def _grouped(
    generations: Iterable[Generation], key: Callable[[Generation], Key]
) -> dict[Key, list[Generation]]:
    groups = defaultdict(list)
    for generation in generations:
        groups[key(generation)].append(generation)
    return groups
