"""The course of a fit: check, prepare, train, score."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from ...data.examples import Columns, Source, read_examples
from ...data.partition import partition
from ...data.prompting import compile_pattern
from ...errors import PrismeError, unknown
from ...evaluation.generation import predict
from ...evaluation.system import NO_DIAL, System, load_lm, load_tokenizer, resolve_name
from ...model import PrismeForCausalLM
from ...model.backbone import context_length
from ...model.conversion import to_adapter
from ...model.settings import SETTING_NAMES, EditorSettings
from ...ranks import claimed, on_first_rank
from ...storage import move_into, read_json, sha256_json, write_json
from ...terminal import say
from ...training.language import LanguageObjective, matched_lora
from ...training.loop import Workplace, train
from ...training.recipe import Recipe
from ...training.stages import CONTROLLER_RECIPE, Course, run_stages
from ...training.states import DEFAULT_CAP_GB
from ...training.stream import Material, Stream
from ..config import explain
from ..memory import PeakMemory
from ..saving import write_system
from ..systems import count_parameters
from .prepare import prepare
from .result import DIALS, FitResult, conclude

REQUEST = "fit.json"
LORA_EPOCHS = 3  # at most; each costs a forward and a backward pass of the backbone
_MICRO_TOKENS = 2048


def fit(
    model: str | os.PathLike[str],
    data: Source,
    out: str | os.PathLike[str],
    *,
    steps: int = 600,
    batch_size: int = 32,
    learning_rate: float = 1e-3,
    seed: int = 1,
    eval_data: Source | None = None,
    max_examples: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    answer_pattern: str | None = None,
    max_new_tokens: int | None = None,
    chat: bool | None = None,
    compare: str | None = None,
    lora_learning_rate: float = 2e-3,
    states_dir: str | os.PathLike[str] | None = None,
    states_cap_gb: float = DEFAULT_CAP_GB,
    **settings: Any,
) -> FitResult:
    """Train an adapter into `out`, or go on where the same call stopped.

    `data` is a file, a Hub dataset, "suite" or a list of rows. Other keywords set the editor.
    """
    out, columns = Path(out), Columns(prompt_column, answer_column)
    _check(data, compare, answer_pattern, settings)
    recipe = _recipe(steps=steps, batch_size=batch_size, learning_rate=learning_rate)
    held_out = None if eval_data is None else read_examples(eval_data, columns)
    parts = partition(read_examples(data, columns)[:max_examples], held_out)
    name = resolve_name(model)
    prepared = prepare(parts, load_tokenizer(name), chat, answer_pattern, max_new_tokens)
    training = recipe.model_dump() | settings | {"seed": seed}
    request = {"model": name, "data": prepared.digest(), "training": training}
    on_first_rank(lambda: _require_ours(out, request))

    lm = load_lm(name)
    prepared.require_fit(context_length(lm))
    prepared = prepared.within_reach(steps * batch_size)
    say(prepared.describe())
    torch.manual_seed(seed)
    system = System(
        PrismeForCausalLM.from_backbone(lm, **settings), prepared.tokenizer, prepared.prompting
    )
    course = Course(
        Material(prepared.rows["training"]),
        Material(prepared.rows["controller"]),
        prepared.examples["calibration"],
        prepared.rows["calibration"],
        recipe,
        CONTROLLER_RECIPE.model_copy(update={"steps": min(steps, CONTROLLER_RECIPE.steps)}),
        Path(states_dir or out / "work" / "states"),
        states_cap_gb,
    )
    with claimed(out):
        on_first_rank(lambda: write_json(out / REQUEST, request))
        seconds = {"prisme": _fit_editor(system, course, seed, out)}
        by_dial = predict(system, parts["held-out"], DIALS)
        scored = {("prisme", d) if d.budget else ("frozen", NO_DIAL): by_dial[d] for d in DIALS}
        if compare:
            epochs = -(-LORA_EPOCHS * len(prepared.rows["training"]) // batch_size)
            lora = _recipe(
                steps=min(steps, epochs),
                batch_size=batch_size,
                learning_rate=lora_learning_rate,
                optimiser="adamw",
            )
            rival, seconds["lora"] = _fit_lora(system, course.editor_material, lora, seed, out)
            scored["lora", NO_DIAL] = predict(rival, parts["held-out"], [NO_DIAL])[NO_DIAL]
        return conclude(out, scored, seconds, seed)


def _check(
    data: Source, compare: str | None, pattern: str | None, settings: dict[str, Any]
) -> None:
    if isinstance(data, str) and data.startswith(("suite:dev", "suite:test")):
        raise PrismeError(f"{data} cannot be trained or calibrated on; pass it as --eval-data")
    if compare not in (None, "lora"):
        raise unknown("comparison", compare, ["lora"])
    if strange := settings.keys() - SETTING_NAMES:
        raise unknown("setting", min(strange), SETTING_NAMES)
    EditorSettings(**settings).check()
    if pattern:
        compile_pattern(pattern)


def _recipe(**settings: Any) -> Recipe:
    try:
        return Recipe(micro_tokens=_MICRO_TOKENS, **settings)
    except ValidationError as error:
        raise explain(error) from None


def _require_ours(out: Path, request: dict[str, Any]) -> None:
    if (out / REQUEST).exists():
        stored = read_json(out / REQUEST)
        if changed := [
            key for key in request if sha256_json(request[key]) != sha256_json(stored[key])
        ]:
            raise PrismeError(
                f"{out} holds a fit with other {changed[0]} settings; choose a new folder"
            )
    elif out.is_file() or any(not path.name.startswith(".") for path in out.glob("*")):
        raise PrismeError(f"{out} already holds other files; choose a new or empty folder")


def _fit_editor(system: System, course: Course, seed: int, out: Path) -> float:
    with PeakMemory() as memory:
        stages = run_stages(system.model, course, seed, Workplace(out / "work", "prisme"))
    record = {
        "system": "prisme",
        "seed": seed,
        "stages": stages,
        "peak_memory_mb": memory.megabytes,
    }
    _save(out, to_adapter(system.model), system, record)
    return sum(stage["seconds"] for stage in stages.values())


def _fit_lora(
    system: System, material: Material, recipe: Recipe, seed: int, out: Path
) -> tuple[System, float]:
    """It changes the backbone in memory, so it comes last."""
    torch.manual_seed(seed)
    adapted = matched_lora(system.backbone, count_parameters(system.model.editor))
    objective = LanguageObjective(system.backbone, Stream(material, recipe, [1], seed))
    place = Workplace(out / "work" / f"lora-{recipe.learning_rate:g}", "lora")
    with PeakMemory() as memory:
        stage = train(objective, recipe, place)
    record = {
        "system": "lora",
        "seed": seed,
        "stages": {"B": stage},
        "peak_memory_mb": memory.megabytes,
    }
    _save(out / "lora", adapted, system, record)
    return replace(system, model=adapted.merge_and_unload()), stage["seconds"]


def _save(folder: Path, adapted: Any, system: System, record: dict[str, Any]) -> None:
    added, _ = adapted.get_nb_trainable_parameters()
    say(f"{record['system']}: {added:,} parameters, {record['stages']['B']['steps']:,} steps")
    record = record | {"base_model": system.backbone.name_or_path, "added_parameters": added}

    def write() -> None:
        with move_into(folder, last="adapter_config.json") as scratch:
            write_system(scratch, adapted, system.tokenizer, system.prompting, record)

    on_first_rank(write)
