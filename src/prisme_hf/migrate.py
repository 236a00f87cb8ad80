"""Stored settings, as today's code must read them.

A setting added after a release takes, in what that release stored, the value that gives the
release's behaviour. At that value it stays out of hashes, so that checkpoints still resume and
frozen protocols still verify. Add a line here with every new setting, and never edit one.
"""

from collections.abc import Mapping
from typing import Any

from .errors import PrismeError
from .storage import FORMAT

# Format 1 stored only the editor settings that differed from these.
FORMAT_1_EDITOR = {
    "editor": "sparse",
    "width": 0,
    "heads": 8,
    "head_size": 16,
    "key_window": 4,
    "context_window": 6,
    "controller_size": 96,
    "training_budgets": [4, 8],
    "route_seed": 0,
    "budget": 4,
    "router": "uniform",
    "entropy_threshold": 0.5,
    "norm_threshold": 0.1,
    "value_lambda": 0.02,
    "value_kappa": 0.0,
    "prisme_format": 1,
}
LATER_EDITOR = {"taps": 4, "ladder_layers": 1, "code_size": 128, "value_actions": 0}
FORMAT_1_RECIPE = {
    "length_pool": 1,
    "check_every": 0,
    "patience": 2,
    "average_steps": 0,
    "feature_dropout": 0,
    "sampled_tokens": 0,
}
FORMAT_1_SUITE = {"test_templates": [3, 4]}
FORMAT_1_TASK: dict[str, Any] = {
    "separator": "",
    "encoding": None,
    "earlier_columns": None,
    "earlier_labels": [],
}
FORMAT_1_STUDY = {
    "task": None,
    "suite": FORMAT_1_SUITE,
    "init_from": None,
    "backbone": {"dtype": None},
    "data": {
        "shares_validation": False,
        "writes_text": False,
        "prompts_space_before_digits": False,
    },
    "editor": FORMAT_1_EDITOR | LATER_EDITOR,
    "backbone_training": FORMAT_1_RECIPE,
    "adapter_training": FORMAT_1_RECIPE,
    "controller_training": FORMAT_1_RECIPE,
    "lora_tuned": {
        "rank": 8,
        "learning_rates": [3e-4, 1e-3, 3e-3],
        "batch_size": 16,
        "max_epochs": 20,
        "patience": 2,
        "max_seeds": None,
    },
}


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored study config, with its format's value for every setting that it lacks."""
    if stored.get("format", 1) != FORMAT:
        raise PrismeError(
            f"this config has format {stored['format']}, but prisme-hf reads {FORMAT}; upgrade"
        )
    task = {"task": FORMAT_1_TASK} if stored.get("task") else {}
    editor = {"editor": implied_editor(stored.get("editor", {}))}
    return _filled(stored, {"format": 1, **FORMAT_1_STUDY, **task, **editor})


def implied_editor(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The editor's settings that `stored` may have left out. Later formats store them all."""
    return FORMAT_1_EDITOR | LATER_EDITOR if stored.get("prisme_format", 1) == 1 else {}


def without_implied(settings: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    """What is hashed: `settings`, less those that a migration would fill in from `implied`."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(implied.get(key), dict):
            kept[key] = without_implied(value, implied[key])
        elif key not in implied or value != implied[key]:
            kept[key] = value
    return kept


def _filled(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    filled = {**defaults, **settings}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            filled[key] = _filled(value, defaults[key])
    return filled
