"""Before a fit writes anything: refusing bad data and bad models, and showing what was read."""

import logging
import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config.study import StudyConfig
from ..data.examples import Example, canonical
from ..data.prompting import Prompting, require_within_context
from ..data.rows import TokenRows
from ..errors import PrismeError
from ..inference.loading import load_lm, load_model, load_tokenizer, resolve_name
from ..model.backbone import context_length, require_supported
from ..tasks.spans import is_copied
from ..tasks.user import UserTask

logger = logging.getLogger(__name__)


class Checked(NamedTuple):
    lm: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    prompting: Prompting
    rows: dict[str, TokenRows]  # of each part and split


def check(task: UserTask, config: StudyConfig) -> Checked:
    """Bad data is refused first, since loading the model takes time."""
    everything = [example for part in task.examples.values() for example in part]
    answers = [example.answer.strip() for example in everything[:8] if example.prompt]
    if answers:
        task.scorer(answers, answers)
    name = resolve_name(str(config.backbone.pretrained))
    tokenizer = load_tokenizer(name)
    prompting = task.prompting(tokenizer)
    rows = {part: prompting.encode(tokenizer, group) for part, group in task.examples.items()}
    lm = load_lm(name, config.backbone.dtype)
    require_supported(lm)
    if config.init_from:
        load_model(config.init_from, backbone=lm)  # which refuses another backbone's adapter
    lengths = [length for part in rows.values() for length in part.lengths.tolist()]
    require_within_context(everything, lengths, context_length(lm))
    largest = max(int(part.ids.max()) for part in rows.values())
    if largest >= lm.get_input_embeddings().num_embeddings:
        token = tokenizer.decode([largest])
        raise PrismeError(f"{name} has no embedding for its tokenizer's token {token!r}")
    return Checked(lm, tokenizer, prompting, rows)


def describe(task: UserTask, config: StudyConfig, checked: Checked) -> None:
    _, tokenizer, prompting, rows = checked
    training = rows["training"]
    if (reach := config.data.adapter_items) < len(training):
        logger.info(f"these steps reach {reach:,} of {len(training):,} training examples")
    window = config.editor.get("window") or math.inf
    if longer := int((training.prompt_lengths > window).sum()):
        logger.info(
            f"{longer:,} prompts are longer than {window} tokens. All of their text can be copied, "
            f"but chains of facts are followed only in the last {window}; --window takes in more"
        )
    prompt, answer = map(tokenizer.decode, training.pair(0))
    counts = {part: len(group) for part, group in rows.items()}
    if task.shares_validation:
        counts["training"] += counts.pop("controller")
    sizes = ", ".join(f"{count:,} {part.replace('_', '-')}" for part, count in counts.items())
    logger.info(f"{sizes} examples. One as the model sees it, with the loss on what is in [[ ]]:")
    logger.info(f"{prompt}[[{answer}]]")
    _describe_answers(prompting, task.examples["training"])


def _describe_answers(prompting: Prompting, examples: Sequence[Example]) -> None:
    if count := len(prompting.labels):
        logger.info(f"Each answer will be one of {count:,} labels; --open-answers allows any.")
    elif prompting.spans:
        listed = list(map(canonical, prompting.other_answers))
        others = "".join(f" or {answer!r}" for answer in listed)
        sample = examples[:1000]
        rest = fmean(not (is_copied(e) or canonical(e.answer) in listed) for e in sample)
        unreachable = f", which {rest:.1%} of the training answers are not" if rest else ""
        held_to = f"a span of its prompt{others}{unreachable}"
        logger.info(f"Each answer will be {held_to}; --open-answers allows any.")
