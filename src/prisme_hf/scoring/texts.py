"""A batch of growing texts: the backbone's cache, and each editor's memory of its own texts."""

import copy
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
from ..model.cache import EditorCache, Tokens
from ..model.editor import Editor
from ..model.features import features_of, layers_for
from ..model.gate import SHUT_BELOW
from ..model.memory import Memory
from ..model.routers import router_class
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
    memory: Memory | None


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
        other._remembered = dict(self._remembered)
        return other

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def start(self, prompts: Sequence[Sequence[int]], editors: Sequence[set[Editor]]) -> Tensor:
        """Read each prompt, for its `editors`. Returns the final states: [texts, columns, d]."""
        self._remembered = {editor: _Remembered([0], None) for editor in set().union(*editors)}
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
        for editor, (rows, memory) in self._remembered.items():
            tokens = Tokens(ids, features[editor.taps], real, starts=torch.zeros_like(real))
            if len(rows) < len(self):
                tokens = Tokens(*(part[rows] for part in tokens))
            layer = EditorCache()
            layer.memory = memory
            self._remembered[editor] = _Remembered(rows, layer.remember(editor, head_rows, tokens))
        return final_state(self.lm, decoded)

    def select(self, parents: list[int], editors: Sequence[Collection[Editor]]) -> None:
        """Keep these texts in this order, each for some of its editors. A text may come twice."""
        if parents != list(range(len(self))):
            self.mask = self.mask[parents]
            if self.length:
                self.cache.reorder_cache(torch.tensor(parents, device=self.lm.device))
                self._drop_empty_columns()
        kept = {}
        for editor, (earlier, memory) in self._remembered.items():
            if rows := [row for row, own in enumerate(editors) if editor in own]:
                place_of = {row: place for place, row in enumerate(earlier)}
                places = [place_of[parents[row]] for row in rows]
                if memory and places != list(range(len(earlier))):
                    memory = padding.without_empty_columns(memory.map(itemgetter(places)))
                kept[editor] = _Remembered(rows, memory)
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
        for editor, (rows, memory) in other._remembered.items():
            rows = [len(self) + row for row in rows]
            if ours := self._remembered.get(editor):
                assert ours.memory and memory
                rows = ours.rows + rows
                memory = padding.stacked_memory(ours.memory, memory)
            self._remembered[editor] = _Remembered(rows, memory)
        padding.append_rows(self.cache, other.cache)
        self.mask = padding.stacked([self.mask, other.mask])

    def think(
        self, thinking: Thinking, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`rows`, `columns`); `rows` is sorted."""
        editor, router_name, budget = thinking
        if editor is None:
            return hidden, torch.zeros_like(rows)
        router = router_class(router_name)(editor, partial(logits_of, self.lm))
        return editor.think(*self._in_memory(editor, rows, columns), hidden, router, budget)

    def is_gate_open(self, editor: Editor, rows: Tensor) -> Tensor:
        """At the last token of these texts."""
        memory, rows, columns = self._in_memory(editor, rows, torch.full_like(rows, -1))
        memory, columns = memory.without_gaps(rows, columns)
        return editor.relevance_of(memory, rows, columns) > SHUT_BELOW

    def _in_memory(
        self, editor: Editor, rows: Tensor, columns: Tensor
    ) -> tuple[Memory, Tensor, Tensor]:
        own, memory = self._remembered[editor]
        assert memory is not None
        if len(own) < len(self):
            rows = torch.searchsorted(rows.new_tensor(own), rows.contiguous())
        return memory, rows, memory.length + columns
