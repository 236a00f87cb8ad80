"""What earlier releases stored, as today's code must read it.

A setting added after a release takes, in what that release stored, the value that gives the
release's behaviour. At that value it stays out of hashes, so that checkpoints still resume and
frozen protocols still verify. Add a line here with every new setting, and never edit one.
"""

import shutil
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import yaml

from .errors import PrismeError
from .model.settings import FIRST_WITH_MARKS
from .storage import FORMAT, read_json, read_json_if_any, sha256_json, write_text

STORED_ADAPTER = "adapter"  # in a job's work folder: the editor that its checkpoints belong to
_FIT_REQUEST = "fit.json"  # by which earlier releases knew a fit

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
    "short_first": 0,
    "drill_steps": 0,
    "buries": False,
    "rewords": False,
    "least_gain": 0,
    "state_tokens": 0,
    "glance_in_16_bits": False,
    "points": False,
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
        "max_core_hours": None,
        "patience": 2,
        "max_seeds": None,
        "micro_tokens": 1024,
        "drill_steps": 0,
        "buries": False,
    },
}


def migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored study config, with its format's value for every setting that it lacks."""
    if stored.get("format", 1) != FORMAT:
        raise PrismeError(
            f"this config has format {stored['format']}, but prisme-hf reads {FORMAT}; upgrade"
        )
    task = {"task": FORMAT_1_TASK} if stored.get("task") else {}
    lists_all = stored.get("editor", {}).get("prisme_format", 1) != 1  # as later editors do
    editor: dict[str, Any] = {"editor": {}} if lists_all else {}
    return filled(stored, {"format": 1, **FORMAT_1_STUDY, **task, **editor})


def editor_meant(asked: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A config that began a run with an earlier editor still means that editor."""
    return stored if stored["prisme_format"] < asked["prisme_format"] else asked


def require_makeable(editor: Mapping[str, Any], job: str) -> None:
    """An editor of an earlier format can be loaded and trained further, but not begun."""
    if editor["prisme_format"] < FIRST_WITH_MARKS:
        raise PrismeError(
            f"{job} was to have an editor of format {editor['prisme_format']}, which can no longer "
            "be made. Finish it with commit aa48244 of prisme-hf, or start again in a new folder"
        )


def has_gate(editor: Mapping[str, Any]) -> bool:
    """Whether an editor with these settings has one, and so needs text to shut it on."""
    return editor.get("prisme_format") != 1


def hashed_configs(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """What the lock hashes of a study's config; then what format 1 may have hashed instead.

    Format 1 also hashed any editor setting that a config spelled out at its default.
    """
    hashed = without_implied(settings, FORMAT_1_STUDY)
    implied = [(k, v) for k, v in FORMAT_1_EDITOR.items() if settings["editor"].get(k) == v]
    for count in range(len(implied) + 1):
        for spelled in combinations(implied, count):
            yield hashed | {"editor": hashed["editor"] | dict(spelled)}


def hashed_recipes(recipe: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The same, for a checkpoint. Format 1 hashed a default as its class wrote it: 0, not 0.0."""
    hashed = without_implied(recipe, FORMAT_1_RECIPE)
    return [hashed, {k: defaults[k] if v == defaults[k] else v for k, v in hashed.items()}]


def upgrade_fit(config: Path) -> None:
    """Give a fit of format 1 the `config` file that it lacked, and a run's work folders.

    It had one seed, and kept its checkpoints under work/ and its adapter on top.
    """
    folder = config.parent
    if config.exists() or not (folder / _FIT_REQUEST).is_file():
        return
    request = read_json(folder / _FIT_REQUEST)
    recipe = request["training"]
    seed = recipe.pop("seed")
    editor = {key: recipe.pop(key) for key in FORMAT_1_EDITOR | LATER_EDITOR if key in recipe}
    draws = recipe["steps"] * recipe["batch_size"]
    part = max(200, draws // 4)
    settings = {
        "format": 1,
        "name": "fit",
        "seeds": [seed],
        "task": {"data": "unrecorded"},
        "data": {"adapter_items": draws, "controller_items": part, "calibration_items": part},
        "backbone": {"pretrained": request["model"], "seed": seed},
        "editor": editor,
        "adapter_training": recipe,
        "controller_training": {"steps": min(recipe["steps"], 1000)},
        "evaluation": {"schedules": ["uniform"], "adaptive": ["value"]},
    }
    work = folder / "work" / f"prisme.seed-{seed}"
    copies = {folder / "work" / stage: work / stage for stage in "BCD"}
    loras = sorted(folder.glob("work/lora-*"), key=lambda path: path.stat().st_mtime)
    if loras and (record := folder / "lora" / "training.json").exists():
        rate = float(loras[-1].name.removeprefix("lora-"))
        steps = read_json(record)["stages"]["B"]["steps"]
        settings["lora"] = {"learning_rate": rate, "steps": steps}
        copies[loras[-1]] = work.with_name(f"lora.seed-{seed}") / "B"
    # Copied and not moved, so that the folder is whole wherever this is stopped.
    for source, target in copies.items():
        if source.exists():
            shutil.copytree(source, target, dirs_exist_ok=True)
    for file in (*folder.glob("adapter_*"), *folder.glob("training.json")):
        (work / STORED_ADAPTER).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, work / STORED_ADAPTER)
    write_text(config, yaml.safe_dump(settings, sort_keys=False))


def stored_thresholds(work: Path) -> dict[str, Any]:
    """What an upgraded fit's calibration chose, which today's rule might not choose again."""
    record = read_json_if_any(work / STORED_ADAPTER / "training.json")
    return record.get("stages", {}).get("D", {}).get("chosen", {})


def require_same_tokens(folder: Path, digests: list[str]) -> None:
    """An earlier release's fit knows its data by its parts' tokens, and perhaps by nothing else."""
    request = folder / _FIT_REQUEST
    if request.is_file() and read_json(request)["data"] != sha256_json(digests):
        raise PrismeError(f"{folder} holds a fit on other data; choose a new folder")


def without_implied(settings: Mapping[str, Any], implied: Mapping[str, Any]) -> dict[str, Any]:
    """What is hashed: `settings`, less those that a migration would fill in from `implied`."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(implied.get(key), dict):
            kept[key] = without_implied(value, implied[key])
        elif key not in implied or value != implied[key]:
            kept[key] = value
    return kept


def filled(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`settings`, with whatever they lack at any depth taken from `defaults`."""
    whole = {**defaults, **settings}
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            whole[key] = filled(value, defaults[key])
    return whole
