"""`prisme generate`: one prompt's greedy answer, and the actions it took."""

from typing import NamedTuple

import torch

from ..errors import PrismeError
from ..evaluation.generation import counting_actions
from ..evaluation.system import Dial, System, greedy
from ..model.backbone import context_length


class Answer(NamedTuple):
    prompt_ids: list[int]
    ids: list[int]  # the stop token included, if one came
    actions: list[int]
    text: str
    cut_short: bool


def answer(system: System, prompt: str, dial: Dial, max_new_tokens: int | None = None) -> Answer:
    if not prompt.strip():
        raise PrismeError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise PrismeError("the prompt is not valid text in this terminal's encoding")
    (prompt_ids,) = system.prompting.encode_prompts(system.tokenizer, [prompt])
    wanted, context = (
        max_new_tokens or system.prompting.max_new_tokens,
        context_length(system.backbone),
    )
    if context and len(prompt_ids) >= context:
        raise PrismeError(
            f"the prompt's {len(prompt_ids)} tokens fill the model's context of {context}"
        )
    ids, stops = (
        torch.tensor([prompt_ids], device=system.model.device),
        system.prompting.stop_token_ids,
    )
    with greedy(system.model, stops), counting_actions(system.model) as counts:
        output = system.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(wanted, context - len(prompt_ids)) if context else wanted,
            **dial.keywords(),
        )
    new = output[0, len(prompt_ids) :].tolist()
    stopped = new[-1] in stops
    text = system.tokenizer.decode(new[: len(new) - stopped])
    return Answer(prompt_ids, new, [int(count) for count in counts], text, not stopped)
