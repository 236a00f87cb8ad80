"""How a fit trains, in all that its caller does not choose. docs/defaults.md gives the reasons."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from ..config.study import CONTROLLER_RECIPE
from ..data.examples import Example
from ..data.stories import are_copied, are_freely_worded, are_long, are_stories, are_sums
from ..tasks.task import VALIDATION_ITEMS

TRAINING_BUDGETS = [2, 3, 4]  # every action on the way has a loss too
STORY_BUDGETS = [2, 2, 3, 3, 4, 4, 8]  # without the last, eight actions would undo what four found
LONG_STORY_BUDGETS = [3, 4, 6, 8]  # a chain of five statements takes about eight actions
FEWEST_STEPS = 600
_MOST_PASSES = 50  # over very few rows, but for `_STEPS_FOR_ANY`
_STEPS_FOR_ANY = 150
_PASSES = 3  # over the data, for as long as that takes no more than `_AMPLE_STEPS`
_AMPLE_STEPS = 3000
_CHECKS = 12  # on the validation rows, in a whole run of stage B
_PATIENCE = 4  # checks, for the rivals that share this recipe
_LEAST_GAIN = 0.015  # in exact match
_CONTROLLER_STEPS = 300
_SUMS_SHORT_FIRST = 0.3  # of the steps. The marks get started on sums only if they have few terms
_FEWEST_FOR_A_PART = 200
# Of answers, in all. In a rollout, every token takes all eight actions.
_MOST_CHARACTERS = {"controller_items": 48_000, "calibration_items": 16_000}
_MOST_PROMPT_CHARACTERS = 300_000  # in each of those parts, all of which the backbone reads
_FEWEST_LONG_ANSWERS = 8


def steps_for(rows: int, batch_size: int) -> int:
    """Enough to learn from few rows, and to reach every one of many."""
    one_pass = math.ceil(rows / batch_size)
    fewest = min(FEWEST_STEPS, max(_STEPS_FOR_ANY, _MOST_PASSES * one_pass))
    return max(fewest, min(_PASSES * one_pass, _AMPLE_STEPS), one_pass)


def default_sections(
    steps: int, batch_size: int, has_gate: bool, training: Sequence[Example] = ()
) -> dict[str, Any]:
    """Of a study's config, to suit the `training` examples."""
    draws = max(1, min(steps * batch_size, 10**9))
    answer_length = fmean([len(example.answer) for example in training] or [1])
    prompt_length = fmean([len(str(example.prompt)) for example in training] or [1])
    wanted = min(
        max(_FEWEST_FOR_A_PART, draws // 4),
        max(VALIDATION_ITEMS, int(_MOST_PROMPT_CHARACTERS / max(1, prompt_length))),
    )
    rolled_out = {
        part: min(wanted, max(_FEWEST_LONG_ANSWERS, int(most / max(1, answer_length))))
        for part, most in _MOST_CHARACTERS.items()
    }
    has_chains = bool(training) and are_stories(training)
    has_long_chains = has_chains and are_long(training)
    # Drills teach the marks to hop and to point. Short stories get hops started by themselves.
    has_drills = has_long_chains or (has_chains and are_copied(training))
    story_budgets = LONG_STORY_BUDGETS if has_long_chains else STORY_BUDGETS
    has_sums = bool(training) and are_sums(training)
    return {
        "editor": {"training_budgets": story_budgets if has_chains else TRAINING_BUDGETS},
        "evaluation": {"schedules": ["uniform"], "adaptive": ["value"]},
        # The states of rows that training never draws would be wasted.
        "data": {
            "adapter_items": draws,
            **rolled_out,
            "shares_validation": has_gate,
            "writes_text": has_gate,
        },
        "adapter_training": {
            "steps": steps,
            "length_pool": 4,
            "short_first": _SUMS_SHORT_FIRST * has_sums,
            "check_every": max(25, steps // _CHECKS),
            "patience": _PATIENCE,
            "least_gain": _LEAST_GAIN,
            "micro_tokens": 2048,
            "average_steps": steps // 4,
            "feature_dropout": 0.3,
            "sampled_tokens": 1536,
            "glance_in_16_bits": True,
            "drill_steps": 2 * min(steps, FEWEST_STEPS) * has_drills,  # at most
            "buries": has_chains,
            "rewords": has_chains and are_freely_worded(training),
            "points": True,
        },
        "controller_training": {
            "steps": min(steps, max(_CONTROLLER_STEPS, steps // 2), CONTROLLER_RECIPE.steps)
        },
    }
