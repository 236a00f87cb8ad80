"""A batch of growing texts: the backbone's cache, and each editor's memory of its own texts."""

import copy
from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel

from ..model.backbone import decoder_of, final_state, logits_of
from ..model.cache import EditorCache, Tokens, row_index
from ..model.features import features_of, layers_for
from ..model.memory import Memory
from ..model.routers import Router, router_class
from ..model.thinking import SHUT_BELOW, Editor
from ..model.versions import CACHE
from . import padding

_SHORTEST_SHARED_OPENING = 32  # tokens


class Thinking(NamedTuple):
    """One way from the backbone's states to those that the head reads. By default, no way."""

    editor: Editor | None = None
    router: str = "none"
    budget: int = 0


class _Remembered(NamedTuple):
    """What one editor holds."""

    rows: list[int]  # of the texts that it reads, in order
    cache: EditorCache


class Texts:
    """Columns are counted from the end, so that -1 is every text's last token."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self.lm = lm
        self.cache = DynamicCache(config=lm.config)
        self.mask = torch.ones(1, 0, dtype=torch.bool, device=lm.device)  # false on padding
        self._remembered: dict[Editor, _Remembered] = {}

    def __copy__(self) -> "Texts":
        """Texts that can go on apart from these."""
        other = Texts(self.lm)
        other.cache = copy.deepcopy(self.cache)
        other.mask = self.mask
        other._remembered = {
            editor: _Remembered(rows, copy.copy(cache))
            for editor, (rows, cache) in self._remembered.items()
        }
        return other

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def start(self, prompts: Sequence[Sequence[int]], editors: Sequence[set[Editor]]) -> Tensor:
        """Read each prompt, for its `editors`. Returns the final states: [texts, columns, d]."""
        every = set().union(*editors)
        self._remembered = {editor: _Remembered([0], EditorCache()) for editor in every}
        states = []
        if shared := self._shared_opening(prompts):
            opening = self.extend(torch.tensor([prompts[0][:shared]]))
            states.append(opening.expand(len(prompts), -1, -1))
        self.select([0] * len(prompts), editors)
        ids = pad_sequence([torch.tensor(prompt[shared:]) for prompt in prompts], True, -1, "left")
        return torch.cat([*states, self.extend(ids)], 1)

    def _shared_opening(self, prompts: Sequence[Sequence[int]]) -> int:
        """The length of an opening, such as worked examples, that is worth reading only once."""
        if len(prompts) == 1 or not padding.attends_to_all(self.cache):
            return 0
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        return shared if shared >= _SHORTEST_SHARED_OPENING else 0

    def extend(self, ids: Tensor) -> Tensor:
        """Add tokens, [texts, tokens], with -1 for padding. Returns their final states."""
        ids = ids.to(self.lm.device)
        real = ids >= 0
        is_step = ids.shape[1] == 1 and bool(real.all())
        ids = ids.clamp(min=0)
        self.mask = torch.cat([self.mask, real], 1)
        taps = {editor.taps for editor in self._remembered}
        decoded = decoder_of(self.lm)(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            output_hidden_states=layers_for(self.lm, taps),
            **{CACHE: self.cache},
        )
        features = {count: features_of(self.lm, decoded, count) for count in taps}
        head_rows = self.lm.get_output_embeddings().weight
        for editor, (rows, cache) in self._remembered.items():
            own = row_index(rows)
            new = ids[own], features[editor.taps][own]
            if is_step:
                cache.step(editor, head_rows, Tokens(*new))
            else:
                cache.remember(editor, head_rows, Tokens(*new, real[own]))
        return final_state(self.lm, decoded)

    def select(self, parents: list[int], editors: Sequence[Collection[Editor]]) -> None:
        """Keep these texts in this order, each for some of its editors. A text may come twice."""
        if parents != list(range(len(self))):
            self.mask = self.mask[parents]
            if self.length:
                self.cache.reorder_cache(torch.tensor(parents, device=self.lm.device))
                self._drop_empty_columns()
        kept = {}
        for editor, (earlier, cache) in self._remembered.items():
            if rows := [row for row, own in enumerate(editors) if editor in own]:
                place_of = {row: place for place, row in enumerate(earlier)}
                places = [place_of[parents[row]] for row in rows]
                if cache.get_seq_length() and places != list(range(len(earlier))):
                    memory = self._memory(editor).map(itemgetter(places))
                    cache = EditorCache(memory=padding.without_empty_columns(memory))
                kept[editor] = _Remembered(rows, cache)
        self._remembered = kept

    def _drop_empty_columns(self) -> None:
        """Or a batch that texts keep joining would grow for ever."""
        used = self.mask.any(0)
        if self.can_join and not used.all():
            padding.keep_columns(self.cache, used)
            self.mask = self.mask[:, used]

    @property
    def can_join(self) -> bool:
        return padding.is_in_columns(self.cache)

    def join(self, other: "Texts") -> None:
        """Add the texts of `other` after these."""
        for editor, (rows, cache) in other._remembered.items():
            rows = [len(self) + row for row in rows]
            if ours := self._remembered.get(editor):
                rows = ours.rows + rows
                memories = self._memory(editor), other._memory(editor)
                cache = EditorCache(memory=padding.stacked_memory(*memories))
            self._remembered[editor] = _Remembered(rows, cache)
        padding.append_rows(self.cache, other.cache)
        self.mask = padding.stacked([self.mask, other.mask])

    def think(
        self, thinking: Thinking, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`rows`, `columns`); `rows` is sorted."""
        editor, _, budget = thinking
        if editor is None:
            return hidden, torch.zeros_like(rows)
        at = self._in_memory(editor, rows, columns)
        return editor.think(*at, hidden, self._router(thinking), budget)

    def think_at_end(
        self, thinking: Thinking, rows: list[int], hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """As `think`, for the last token of these texts: [rows, 1, d] and [rows, 1]."""
        if thinking.editor is None:
            return hidden, hidden.new_zeros(len(rows), 1, dtype=torch.long)
        own, cache = self._remembered[thinking.editor]
        places = [bisect_left(own, row) for row in rows]
        return cache.think(hidden, self._router(thinking), thinking.budget, places)

    def is_gate_open(self, editor: Editor, rows: Tensor) -> Tensor:
        """At the last token of these texts."""
        memory, rows, columns = self._in_memory(editor, rows, torch.full_like(rows, -1))
        memory, columns = memory.without_gaps(rows, columns)
        return editor.relevance_of(memory, rows, columns) > SHUT_BELOW

    def _router(self, thinking: Thinking) -> Router:
        assert thinking.editor
        return router_class(thinking.router)(thinking.editor, partial(logits_of, self.lm))

    def _memory(self, editor: Editor) -> Memory:
        head_rows = self.lm.get_output_embeddings().weight
        return self._remembered[editor].cache.remember(editor, head_rows)

    def _in_memory(
        self, editor: Editor, rows: Tensor, columns: Tensor
    ) -> tuple[Memory, Tensor, Tensor]:
        if len(own := self._remembered[editor].rows) < len(self):
            rows = torch.searchsorted(rows.new_tensor(own), rows.contiguous())
        memory = self._memory(editor)
        return memory, rows, memory.length + columns
