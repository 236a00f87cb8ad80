"""A batch of growing texts: the backbone's cache, and each editor's memory of them."""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from ..model.backbone import decoder_of, final_state, logits_of
from ..model.cache import EditorCache, Tokens
from ..model.editor import Editor
from ..model.features import features_of, layers_for
from ..model.routers import router_class
from ..model.versions import CACHE
from .system import Dial

_SHORTEST_SHARED_OPENING = 32  # tokens


class Texts:
    """`hidden` holds the states of the tokens read last: [texts, tokens, d]."""

    hidden: Tensor

    def __init__(self, lm: PreTrainedModel, editors: Collection[Editor]) -> None:
        self.lm = lm
        self.cache = DynamicCache(config=lm.config)
        self.memories = {editor: EditorCache() for editor in editors}
        self.mask = torch.ones(1, 0, dtype=torch.bool, device=lm.device)

    def __copy__(self) -> "Texts":
        """Texts that can go on apart from these."""
        other = Texts(self.lm, ())
        other.cache = copy.deepcopy(self.cache)
        other.memories = {editor: copy.copy(memory) for editor, memory in self.memories.items()}
        other.mask = self.mask
        other.hidden = self.hidden
        return other

    @property
    def length(self) -> int:
        return self.mask.shape[1]

    def start(self, prompts: Sequence[list[int]]) -> None:
        """Read the prompts. An opening that all share, such as worked examples, is read once."""
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        # That leaves padding inside the texts, which a sliding window would count.
        attends_to_all = all(type(layer) is DynamicLayer for layer in self.cache.layers)
        if shared >= _SHORTEST_SHARED_OPENING and attends_to_all:
            self.extend(torch.tensor([prompts[0][:shared]], device=self.lm.device))
            prompts = [prompt[shared:] for prompt in prompts]
        self.select(torch.zeros(len(prompts), dtype=torch.long, device=self.lm.device))
        ids = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(self.lm.device)
        self.extend(ids.clamp(min=0), ids >= 0)

    def extend(self, ids: Tensor, real: Tensor | None = None) -> None:
        """Add tokens, [texts, tokens], of which those not `real` are padding."""
        real = torch.ones_like(ids, dtype=torch.bool) if real is None else real
        self.mask = torch.cat([self.mask, real], 1)
        decoded = decoder_of(self.lm)(
            input_ids=ids,
            attention_mask=self.mask.long(),
            position_ids=(self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :],
            use_cache=True,
            output_hidden_states=layers_for(self.lm, [editor.taps for editor in self.memories]),
            **{CACHE: self.cache},
        )
        self.hidden = final_state(self.lm, decoded)
        for editor, memory in self.memories.items():
            features = features_of(self.lm, decoded, editor.taps)
            tokens = Tokens(ids, features, real, starts=torch.zeros_like(real))
            memory.remember(editor, self.lm.get_output_embeddings().weight, tokens)

    def select(self, rows: Tensor) -> None:
        """Keep these texts, in this order. A text may be kept several times."""
        if self.length:
            for cache in (self.cache, *self.memories.values()):
                cache.reorder_cache(rows)
        self.mask = self.mask[rows]

    def edited(
        self, editor: Editor | None, dial: Dial, rows: Tensor, columns: Tensor, hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """h' and the number of actions, for the tokens at (`rows`, `columns`); `rows` is sorted."""
        if editor is None or not dial.budget:
            return hidden, torch.zeros_like(rows)
        memory = self.memories[editor].memory
        assert memory is not None
        router = router_class(dial.router)(editor, partial(logits_of, self.lm))
        return editor.think(memory, rows, columns, hidden, router, dial.budget)
