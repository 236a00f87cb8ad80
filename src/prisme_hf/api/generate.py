"""`prisme generate`: one prompt's greedy answer, and the actions it took."""

from typing import NamedTuple

from ..data.examples import Example
from ..errors import PrismeError
from ..inference.engine import Batch
from ..inference.evidence import Evidence
from ..inference.system import Dial, System


class Answer(NamedTuple):
    prompt_ids: list[int]
    ids: list[int]  # the stop token included, if one came
    actions: list[int]
    text: str
    cut_short: bool
    probability: float | None  # that it is right
    evidence: Evidence | None


def answer(
    system: System,
    prompt: str,
    dial: Dial,
    max_new_tokens: int | None = None,
    evidence: bool = False,
) -> Answer:
    if not prompt.strip():
        raise PrismeError("the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise PrismeError("the prompt is not valid text in this terminal's encoding")
    prompt_ids = system.encode(Example("", prompt, "", "the prompt"))
    generation = system.ask(prompt_ids, dial, max_new_tokens, is_task=system.only_classifies)
    generation = system.with_evidence(generation, prompt) if evidence else generation
    Batch(system.backbone, [generation]).finish()
    return Answer(
        prompt_ids,
        generation.ids,
        [token.actions for token in generation.tokens],
        system.answer_of(generation),
        not generation.has_stopped,
        generation.probability,
        system.evidence_of(generation),
    )
