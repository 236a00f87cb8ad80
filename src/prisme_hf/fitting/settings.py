"""From a call of `fit` to the settings of a study: what the caller chose, over what was stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from datasets import DatasetDict
from peft import PeftConfig

from ..config.study import StudyConfig
from ..data.columns import Columns
from ..data.prompting import ONE_LINE
from ..errors import PrismeError
from ..inference.loading import is_adapter, load_words
from ..methods.registry import BACKBONE, SUBJECT
from ..migrate import filled
from ..model import PrismeAdapterConfig
from ..model.settings import SHAPE_NAMES
from ..tasks.partition import HELD_OUT
from ..tasks.sources import IN_MEMORY, Source
from ..tasks.user import LATEST_VERSION

MAX_SEEDS = 100
_DEFAULTS: dict[str, Any] = {
    "name": "fit",
    "seeds": [1],
    "task": {"version": LATEST_VERSION},
    "systems": [BACKBONE, SUBJECT],
    "adapter_training": {"batch_size": 32, "learning_rate": 1e-3},
}


def chosen_settings(
    keys: Mapping[str, Any], given: Mapping[str, Any], stored: StudyConfig | None
) -> dict[str, Any]:
    """`keys` has values by their dotted keys in the config, and `given` all `fit`'s arguments."""
    named: dict[str, Any] = {"editor": dict(given["settings"]), "backbone": {}, "task": {}}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        if value is not None:
            (named.setdefault(section, {}) if section else named)[name] = value
    inherited = _inherited(named["init_from"], named["editor"]) if "init_from" in named else {}
    earlier = stored.model_dump() if stored else filled(inherited, _DEFAULTS)

    named["seeds"] = _seeds(given["seed"], given["seeds"], earlier["seeds"])
    named["backbone"]["seed"] = named["seeds"][0]
    if (compare := given["compare"]) is not None:
        listed = compare if isinstance(compare, str) else " ".join(compare)
        rivals = listed.replace(",", " ").split()
        named["systems"] = list(dict.fromkeys([BACKBONE, SUBJECT, *rivals]))
    column, template = given["prompt_column"], given["prompt_template"]
    Columns(column, given["answer_column"], template)  # which refuses those that conflict
    if column or template:  # either replaces the other
        named["task"] |= {"prompt_column": column, "prompt_template": template}
    return filled(named, earlier)


def _seeds(first: int | None, count: int | None, earlier: Sequence[int]) -> list[int]:
    if count is not None and not 1 <= count <= MAX_SEEDS:
        raise PrismeError(f"seeds is how many to train, from 1 to {MAX_SEEDS}, not {count}")
    if first in (None, earlier[0]) and count is None:
        return list(earlier)
    first = earlier[0] if first is None else first
    return list(range(first, first + (count or len(earlier))))


def _inherited(adapter: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What a fit takes over from the adapter that it trains further. Its sizes cannot change."""
    config = PeftConfig.from_pretrained(adapter) if is_adapter(adapter) else None
    if not isinstance(config, PrismeAdapterConfig):
        raise PrismeError(f"{adapter} is not a PRISME adapter")
    sizes = {name: value for name, value in config.editor_settings().items() if name in SHAPE_NAMES}
    if changed := [name for name in sizes if settings.get(name, sizes[name]) != sizes[name]]:
        raise PrismeError(f"{adapter} has {changed[0]} {sizes[changed[0]]}, which cannot change")
    prompting = load_words(adapter)[1]
    pattern = prompting.answer_pattern
    return {
        "editor": {"training_budgets": config.training_budgets, "window": config.window} | sizes,
        "backbone": {"dtype": prompting.dtype},
        "task": {
            "prompt_template": prompting.prompt_template,
            "answer_pattern": None if pattern == ONE_LINE else pattern,  # which the data decides
            "chat": prompting.chat,
            "separator": prompting.separator or None,
            "earlier_columns": prompting.columns(Columns()).trained,
            "earlier_labels": prompting.labels,
        },
    }


def named_splits(eval_data: Any, stored: StudyConfig | None) -> Mapping[str, Source]:
    if eval_data is None:
        splits = stored.task.eval_data if stored and stored.task else {}
        if IN_MEMORY in splits.values():
            raise PrismeError("this fit was scored on rows in memory; pass that eval_data again")
        return splits
    is_named = isinstance(eval_data, Mapping) and not isinstance(eval_data, DatasetDict)
    return eval_data if is_named else {HELD_OUT: eval_data}
