"""A loaded model with its way of prompting. Every command and every score asks through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.examples import Example
from ..data.prompting import Prompting, greedy_config
from ..errors import PrismeError
from ..model import PrismeForCausalLM
from ..model.backbone import context_length
from ..model.fast import fast_backbone
from ..model.private import with_own_hooks, with_submodule
from ..model.routers import router_class
from ..model.settings import STUDY_BUDGETS, check_budget
from ..model.thinking import Editor
from .decoding import Generation, LabelTrie, Token, label_trie
from .texts import Thinking


class Dial(NamedTuple):
    router: str
    budget: int

    def keywords(self) -> dict[str, Any]:
        return {} if self == NO_DIAL else self._asdict()


NO_DIAL = Dial("none", 0)  # of a model without an editor
LADDER = tuple(Dial("uniform", budget) for budget in (0, *STUDY_BUDGETS))


@dataclass(frozen=True)
class System:
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting

    @property
    def thinks(self) -> bool:
        return isinstance(self.model, PrismeForCausalLM)

    @property
    def backbone(self) -> PreTrainedModel:
        return self.model.backbone if self.thinks else self.model

    @property
    def editor(self) -> Editor | None:
        return self.model.editor if self.thinks else None

    def on_fast_path(self, int8: bool = False) -> "System":
        """With the backbone's step for one token of one text compiled."""
        fast = fast_backbone(self.backbone, int8)
        model = with_submodule(self.model, "backbone", fast) if self.thinks else fast
        return replace(self, model=model)

    def dial(self, router: str | None = None, budget: int | None = None) -> Dial:
        """The checkpoint's own defaults fill in what is not given."""
        if not self.thinks:
            if router or budget:
                raise PrismeError(
                    "this model has no PRISME editor, so it takes no budget or router"
                )
            return NO_DIAL
        router_class(router := router or self.model.config.router)
        return Dial(router, check_budget(self.model.config.budget if budget is None else budget))

    def thinking(self, dial: Dial) -> Thinking:
        return Thinking(self.editor, *dial) if self.thinks and dial.budget else Thinking()

    def encode(self, example: Example) -> list[int]:
        """The tokens that its prompt would have had in training."""
        return self.prompting.encode_asked(self.tokenizer, example)

    def ask(self, prompt_ids: list[int], dial: Dial, limit: int | None = None) -> Generation:
        """An answer for a `Batch` to generate. It ends with the model's context at the latest."""
        limit = self.prompting.max_new_tokens if limit is None else limit
        if not prompt_ids:
            raise PrismeError("the prompt is empty")
        if context := context_length(self.backbone):
            if len(prompt_ids) + bool(limit) > context:
                raise PrismeError(
                    f"the prompt's {len(prompt_ids)} tokens fill the model's context of {context}"
                )
            limit = min(limit, context - len(prompt_ids))
        stops = self.prompting.stop_token_ids
        gate = self.editor if self._labels else None
        return Generation(prompt_ids, self.thinking(dial), limit, stops, self._labels, gate)

    def decode(self, ids: Sequence[int]) -> str:
        """What `ids` add to a text. At a text's start, some tokenizers would drop their space."""
        anchor_ids, anchor = self._anchor
        text = self.tokenizer.decode([*anchor_ids, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(anchor)

    def text_of(self, tokens: Sequence[Token]) -> str:
        """The answer proper, without any thought that the model wrote before it."""
        return self.prompting.answer_proper(self.decode([token.id for token in tokens]))

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.tokenizer("a", add_special_tokens=False).input_ids
        return ids, self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _labels(self) -> LabelTrie | None:
        examples = [Example("", "?", label, "the labels") for label in self.prompting.labels]
        return label_trie(self.prompting.encode(self.tokenizer, examples).answers()) or None


def generate_greedily(
    model: PreTrainedModel, ids: Tensor, dial: Dial, stops: Sequence[int], **options: Any
) -> tuple[Tensor, Tensor]:
    """The new tokens and each one's actions, both [batch, tokens], from stock `generate`.

    It is what a user's own program runs, and so what the latencies time.
    """
    counts = []

    def count(_module: Any, _inputs: Any, output: Any) -> None:
        taken = getattr(output, "actions_taken", None)
        counts.append(torch.zeros_like(ids[:, -1]) if taken is None else taken[:, -1])

    # Threads may share the model, so the hook and the settings go on a copy of its outer module.
    own = with_own_hooks(model)
    own.register_forward_hook(count)
    own.generation_config = greedy_config(stops)
    mask = torch.ones_like(ids)
    output = own.generate(input_ids=ids, attention_mask=mask, **dial.keywords(), **options)
    return output[:, ids.shape[1] :], torch.stack(counts, 1)
