"""A batch of growing texts: the backbone's cache, and each editor's memory of its own texts."""

import copy
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import partial
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .. import runtime  # noqa: F401 - which gives editors their graphs
from ..cpu_attention import quick_pass
from ..model.backbone import decoder_of, final_state, head_weight_of, logits_of
from ..model.cache import EditorCache, Tokens, batch_index
from ..model.features import features_of, layers_for
from ..model.memory import PADDING, Memory, at_positions
from ..model.routers import Router, router_class
from ..model.thinking import SHUT_BELOW, Editor
from ..model.versions import CACHE
from . import padding
from .prefixes import BLOCK_TOKENS, Block


class Thinking(NamedTuple):
    """One way from the backbone's states to those that the head reads. By default, no way."""

    editor: Editor | None = None
    router: str = "none"
    budget: int = 0
    is_gated: bool = True  # or the text is known to be the task's, and the gate is held open


class _Remembered(NamedTuple):
    """What one editor holds."""

    sequences: list[int]  # of the texts that it reads, in order
    cache: EditorCache


class Texts:
    """Positions are counted from the end, so that -1 is every text's last token."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self.lm = lm
        self.may_trace = False  # whether an editor's graph is worth making, if none is stored
        self.cache = padding.whole_cache(lm)
        self.is_by_position = padding.is_by_position(self.cache)
        self.mask = torch.ones(1, 0, dtype=torch.bool, device=lm.device)  # false on padding
        self._remembered: dict[Editor, _Remembered] = {}

    def __copy__(self) -> "Texts":
        """Texts that can go on apart from these."""
        other = Texts(self.lm)
        if self.is_by_position:  # such layers replace their tensors, and never write into them
            other.cache.layers = list(map(copy.copy, self.cache.layers))
        else:
            other.cache = copy.deepcopy(self.cache)
        other.mask = self.mask
        other._remembered = {
            editor: _Remembered(sequences, copy.copy(cache))
            for editor, (sequences, cache) in self._remembered.items()
        }
        return other

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def seat(self, editors: Sequence[set[Editor]], opening: Sequence[Block] = ()) -> None:
        """Begin a text for each set of editors, all with this opening."""
        self.mask = self.mask.new_ones(len(editors), len(opening) * BLOCK_TOKENS)
        for number in opening[0].layers if opening else ():
            parts = zip(*(block.layers[number] for block in opening), strict=True)
            keys, values = (torch.cat(part, 2).expand(len(self), -1, -1, -1) for part in parts)
            self.cache.layers[number].update(keys, values)
        for editor in dict.fromkeys(editor for own in editors for editor in own):
            sequences = [sequence for sequence, own in enumerate(editors) if editor in own]
            memory = None
            if opening:
                first, *later = (block.memories[editor] for block in opening)
                memory = first.followed_by(*later).map(itemgetter([0] * len(sequences)))
            self._remembered[editor] = _Remembered(sequences, EditorCache(memory=memory))

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        editors: Sequence[set[Editor]],
        opening: Sequence[Block],
    ) -> Tensor:
        """Read each prompt for its `editors`, with padding after it until `align_ends`.

        Returns the final states: [texts, positions, d].
        """
        self.seat(editors, opening)
        ids = pad_sequence([torch.tensor(prompt[self.length :]) for prompt in prompts], True, -1)
        earlier = [block.states.expand(len(self), -1, -1) for block in opening]
        return torch.cat([*earlier, self.extend(ids)], 1)

    def block(self, states: Tensor, sequence: int, number: int) -> Block:
        """A copy of one block of a text, between `start` and `align_ends`."""
        positions = slice(number * BLOCK_TOKENS, (number + 1) * BLOCK_TOKENS)
        layers = {
            at: (
                each.keys[sequence, None, :, positions].clone(),
                each.values[sequence, None, :, positions].clone(),
            )
            for at, each in enumerate(self.cache.layers)
            if each.is_initialized
        }
        memories = {
            editor: self._memory(editor).map(
                itemgetter((sequences.index(sequence), None, positions))
            )
            for editor, (sequences, _) in self._remembered.items()
            if sequence in sequences
        }
        memories = {editor: memory.map(torch.clone) for editor, memory in memories.items()}
        return Block(layers, states[sequence, None, positions].clone(), memories)

    def align_ends(self) -> None:
        """Move the padding from after each text to before it."""
        if not self.mask.all():
            order = self.mask.int().argsort(dim=1, stable=True)
            self.mask = self.mask.gather(1, order)
            padding.reorder_positions(self.cache, order)
            for editor, (sequences, _) in self._remembered.items():
                memory = self._memory(editor).map(partial(at_positions, positions=order[sequences]))
                self._remembered[editor] = _Remembered(sequences, EditorCache(memory=memory))
        if not getattr(decoder_of(self.lm), "keeps_every_position", False):
            self.cache = padding.with_sliding_layers(self.cache, self.lm)

    def extend(self, ids: Tensor) -> Tensor:
        """Add tokens, [texts, tokens], with -1 for padding. Returns their final states."""
        ids = ids.to(self.lm.device)
        attention_mask = ids >= 0
        is_step = ids.shape[1] == 1 and bool(attention_mask.all())
        ids = ids.clamp(min=0)
        self.mask = torch.cat([self.mask, attention_mask], 1)
        # Padding after a text is invisible to it, and attention is quicker without a mask.
        needs_mask = not self.mask[:, 0].all()
        taps = {editor.taps for editor in self._remembered}
        with quick_pass(self.lm, ids):
            decoded = decoder_of(self.lm)(
                input_ids=ids,
                attention_mask=self.mask.long() if needs_mask else None,
                position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
                use_cache=True,
                output_hidden_states=layers_for(self.lm, taps),
                **{CACHE: self.cache},
            )
        features = {count: features_of(self.lm, decoded, count) for count in taps}
        head_weight = head_weight_of(self.lm)
        for editor, (sequences, cache) in self._remembered.items():
            own = batch_index(sequences)
            new = ids[own], features[editor.taps][own]
            if is_step:
                cache.may_trace = self.may_trace
                cache.step(editor, head_weight, Tokens(*new))
            else:
                cache.remember(editor, head_weight, Tokens(*new, attention_mask[own]))
        return final_state(self.lm, decoded)

    def select(self, parents: list[int], editors: Sequence[Collection[Editor]]) -> None:
        """Keep these texts in this order, each for some of its editors. A text may come twice."""
        if parents != list(range(len(self))):
            self.mask = self.mask[parents]
            self.cache.reorder_cache(torch.tensor(parents, device=self.lm.device))
            self._drop_empty_positions()
        kept = {}
        for editor, (earlier, cache) in self._remembered.items():
            if sequences := [sequence for sequence, own in enumerate(editors) if editor in own]:
                place_of = {sequence: place for place, sequence in enumerate(earlier)}
                places = [place_of[parents[sequence]] for sequence in sequences]
                if places != list(range(len(earlier))):
                    memory = self._memory(editor).map(itemgetter(places))
                    cache = EditorCache(memory=padding.without_empty_positions(memory))
                kept[editor] = _Remembered(sequences, cache)
        self._remembered = kept

    def _drop_empty_positions(self) -> None:
        """Or a batch that texts keep joining would grow for ever."""
        used = int(self.mask.any(0).sum())
        if self.is_by_position and used < self.length:
            padding.keep_last_positions(self.cache, used)
            self.mask = self.mask[:, -used:]

    def join(self, others: Sequence["Texts"]) -> None:
        """Add the others' texts after these."""
        every = [self, *others]
        firsts = list(accumulate(map(len, every), initial=0))
        remembered = {}
        for editor in dict.fromkeys(editor for texts in every for editor in texts._remembered):
            own = {at: t for at, t in zip(firsts, every, strict=False) if editor in t._remembered}
            sequences = [
                at + sequence
                for at, texts in own.items()
                for sequence in texts._remembered[editor].sequences
            ]
            memory = padding.stacked_memory([texts._memory(editor) for texts in own.values()])
            remembered[editor] = _Remembered(sequences, EditorCache(memory=memory))
        self._remembered = remembered
        padding.append_sequences(self.cache, [other.cache for other in others])
        self.mask = padding.stacked([texts.mask for texts in every])

    def think(
        self, thinking: Thinking, sequences: Tensor, positions: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `Editor.think`."""
        if (editor := thinking.editor) is None:
            return hidden, torch.zeros_like(sequences)
        at = self._in_memory(editor, sequences, positions)
        return editor.think(*at, hidden, self._router(thinking), thinking.budget, thinking.is_gated)

    def think_at_end(
        self, thinking: Thinking, sequences: list[int], hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `think`, for the last token of these texts: [sequences, 1, d] and [sequences, 1]."""
        if thinking.editor is None:
            return hidden, hidden.new_zeros(len(sequences), 1, dtype=torch.long)
        own, cache = self._remembered[thinking.editor]
        cache.may_trace = self.may_trace
        cache.use_graph(thinking.editor, head_weight_of(self.lm))
        places = [bisect_left(own, sequence) for sequence in sequences]
        return cache.think(
            hidden, self._router(thinking), thinking.budget, places, thinking.is_gated
        )

    def is_gate_open(self, editor: Editor, sequences: Tensor) -> Tensor:
        """At the last token of these texts."""
        memory, sequences, positions = self._in_memory(
            editor, sequences, torch.full_like(sequences, -1)
        )
        memory, positions = memory.without_gaps(sequences, positions)
        return editor.relevance_of(memory, sequences, positions) > SHUT_BELOW

    def memory_of(self, editor: Editor, sequence: int) -> Memory:
        """Of one text, without padding."""
        memory = self._memory(editor)
        own = self._remembered[editor].sequences.index(sequence)
        is_real = memory.position_ids[own] != PADDING
        return memory.map(lambda part: part[own, is_real][None])

    def _router(self, thinking: Thinking) -> Router:
        assert thinking.editor
        return router_class(thinking.router)(thinking.editor, partial(logits_of, self.lm))

    def _memory(self, editor: Editor) -> Memory:
        head_weight = head_weight_of(self.lm)
        return self._remembered[editor].cache.remember(editor, head_weight)

    def _in_memory(
        self, editor: Editor, sequences: Tensor, positions: Tensor
    ) -> tuple[Memory, Tensor, Tensor]:
        if len(own := self._remembered[editor].sequences) < len(self):
            sequences = torch.searchsorted(sequences.new_tensor(own), sequences.contiguous())
        memory = self._memory(editor)
        return memory, sequences, memory.length + positions
