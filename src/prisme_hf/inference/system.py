"""A loaded model with its way of prompting. Every command and every score asks through it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.examples import Example, Messages
from ..data.prompting import Prompting, greedy_config
from ..errors import PrismeError
from ..model import PrismeForCausalLM
from ..model.backbone import context_length
from ..model.private import with_own_hooks, with_submodule
from ..model.routers import router_class
from ..model.settings import STUDY_BUDGETS, check_budget
from ..model.thinking import Editor
from ..tasks.answers import AnswerSpace
from .decoding import Generation, Token
from .evidence import Evidence, SplitPrompt
from .texts import Thinking

logger = logging.getLogger(__name__)


class Dial(NamedTuple):
    router: str
    budget: int

    def keywords(self) -> dict[str, Any]:
        return {} if self == NO_DIAL else self._asdict()


NO_DIAL = Dial("none", 0)  # of a model without an editor
LADDER = tuple(Dial("uniform", budget) for budget in (0, *STUDY_BUDGETS))
_TOLD: WeakSet[Editor | None] = WeakSet()  # editors whose window the user has been told of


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
        """With the backbone's steps in ONNX Runtime. A backbone that cannot go there says so."""
        from ..runtime.backbone import fast_backbone, has_graphs

        if not has_graphs(fast := fast_backbone(self.backbone, int8)):
            return self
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

    @property
    def only_classifies(self) -> bool:
        """A classifier of plain prompts does no other work, so every request is its task's."""
        return bool(self.prompting.labels) and not (self.prompting.chat or self.prompting.script)

    def encode(self, example: Example) -> list[int]:
        """The tokens that its prompt would have had in training."""
        return self.prompting.encode_asked(self.tokenizer, example)

    def ask(
        self, prompt_ids: list[int], dial: Dial, limit: int | None = None, is_task: bool = False
    ) -> Generation:
        """An answer for a `Batch` to generate. It ends with the model's context at the latest.

        A prompt that is known to be the task's gets the editor and the labels. Of any other, the
        editor's gate decides.
        """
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
        allowed = self._answers.for_prompt(prompt_ids)
        # At budget 0 the backbone answers, whose probabilities were not the ones calibrated.
        scaling = self.prompting.scaling if dial.budget or not self.thinks else None
        gate = self.editor if (allowed or scaling) and not is_task else None
        thinking = Thinking()
        if self.thinks and dial.budget:
            thinking = Thinking(self.editor, *dial, is_gated=not is_task)
            self._tell_of_window(prompt_ids)
        return Generation(prompt_ids, thinking, limit, stops, allowed, gate, scaling=scaling)

    def with_evidence(self, generation: Generation, prompt: str | Messages) -> Generation:
        """The same question, whose answer will also have evidence in the text of its `prompt`."""
        if not generation.thinking.editor:
            raise PrismeError("evidence needs a PRISME editor, and a budget of at least 1")
        spelled = self._answers.vocabulary.spelled
        pieces = [spelled([token]) for token in generation.prompt_ids]
        return replace(generation, split_prompt=SplitPrompt.of(prompt, pieces))

    def evidence_of(self, generation: Generation) -> Evidence | None:
        """None unless it was asked `with_evidence`. An answer that took no action rests on none."""
        if not (split_prompt := generation.split_prompt):
            return None
        weights = generation.weights or [0.0] * len(split_prompt.statements)
        is_span = self.prompting.spans and bool(generation.labels)
        return split_prompt.evidence(weights, self.answer_of(generation).strip(), is_span)

    def tokens_outside_window(self, prompt_ids: Sequence[int]) -> int:
        """How many of a prompt's first tokens the actions of an editor of format 3 cannot see."""
        settings = self.editor.settings if self.editor else None
        window = settings and settings.editor_settings().get("window")
        return max(0, len(prompt_ids) - window) if window else 0

    def _tell_of_window(self, prompt_ids: Sequence[int]) -> None:
        if (outside := self.tokens_outside_window(prompt_ids)) and self.editor not in _TOLD:
            _TOLD.add(self.editor)
            logger.warning(
                f"this adapter's window is {len(prompt_ids) - outside:,} tokens, so its actions "
                f"leave out the start of longer prompts, such as one of {len(prompt_ids):,}; "
                "fit it again to reach the whole text"
            )

    def decode(self, ids: Sequence[int]) -> str:
        """What `ids` add to a text. At a text's start, some tokenizers would drop their space."""
        anchor_ids, anchor = self._anchor
        text = self.tokenizer.decode([*anchor_ids, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(anchor)

    def text_of(self, tokens: Sequence[Token]) -> str:
        """The answer proper, without any thought that the model wrote before it."""
        return self.prompting.answer_proper(self.decode([token.id for token in tokens]))

    def answer_of(self, generation: Generation) -> str:
        return "" if self.is_cut_thought(generation) else self.text_of(generation.written)

    def thought_end(self, prompt_ids: Sequence[int]) -> str | None:
        """What would end a thought; None if none can come, as when the template has closed it."""
        marker = self.prompting.answer_marker
        return None if not marker or self._ending(prompt_ids).endswith(marker) else marker

    def is_cut_thought(self, generation: Generation) -> bool:
        """Whether it was cut short before its thought had ended, and so holds no answer."""
        if generation.has_stopped or not (marker := self.thought_end(generation.prompt_ids)):
            return False
        text = self.decode(generation.ids)
        if marker in text or not marker.startswith("</"):  # only a tag says how a thought opens
            return marker not in text
        opening = marker.replace("/", "", 1)
        is_opened = opening in text or opening.startswith(text.strip())
        return is_opened or self._ending(generation.prompt_ids).endswith(opening)

    def _ending(self, prompt_ids: Sequence[int]) -> str:
        return self.decode(prompt_ids[-16:]).rstrip()

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.tokenizer("a", add_special_tokens=False).input_ids
        return ids, self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    @cached_property
    def _answers(self) -> AnswerSpace:
        return AnswerSpace(self.tokenizer, self.prompting)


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
