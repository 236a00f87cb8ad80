"""A system to score: a model with its tokenizer and its way of prompting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.prompting import Prompting, greedy_config
from ..errors import PrismeError
from ..model import PrismeForCausalLM
from ..model.editor import Editor
from ..model.fast import fast_backbone
from ..model.private import with_own_hooks
from ..model.routers import router_class
from ..model.settings import STUDY_BUDGETS, check_budget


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
        if self.thinks:
            return replace(self, model=self.model.set_fast_path(int8=int8))
        return replace(self, model=fast_backbone(self.model, int8))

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


def generate_greedily(
    model: PreTrainedModel, ids: Tensor, dial: Dial, stops: Sequence[int], **options: Any
) -> tuple[Tensor, Tensor]:
    """The new tokens and each one's actions, both [batch, tokens], from stock `generate`."""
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
