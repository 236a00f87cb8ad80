"""`prisme generate`: one prompt's greedy answer, and the actions it took."""

from typing import NamedTuple

import torch

from ..errors import PrismeError
from ..model.backbone import context_length
from ..scoring.system import Dial, System, generate_greedily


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
    wanted = max_new_tokens or system.prompting.max_new_tokens
    if context := context_length(system.backbone):
        if len(prompt_ids) >= context:
            raise PrismeError(
                f"the prompt's {len(prompt_ids)} tokens fill the model's context of {context}"
            )
        wanted = min(wanted, context - len(prompt_ids))
    ids = torch.tensor([prompt_ids], device=system.model.device)
    stops = system.prompting.stop_token_ids
    output, actions = generate_greedily(system.model, ids, dial, stops, max_new_tokens=wanted)
    new = output[0].tolist()
    stopped = new[-1] in stops
    text = system.prompting.answer_proper(system.tokenizer.decode(new[: len(new) - stopped]))
    return Answer(prompt_ids, new, actions[0].tolist(), text, not stopped)
