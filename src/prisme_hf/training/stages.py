"""Stages B to D in a row, as the study and `fit` both run them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.examples import Example
from ..data.rows import TokenRows
from ..model import PrismeForCausalLM
from ..ranks import on_first_rank
from .calibration import calibrate
from .clock import Clock
from .control import ControllerObjective
from .editing import EditorObjective
from .loop import Workplace, train
from .recipe import Recipe
from .states import StateStore
from .stream import Material, Stream

STAGES = ("B", "C", "D")
CONTROLLER_RECIPE = Recipe(steps=1000, batch_size=64, learning_rate=3e-3, weight_decay=0.1)


@dataclass(frozen=True)
class Course:
    """Three sets of rows with none in common, and how to train on them."""

    editor_material: Material
    controller_material: Material
    calibration_examples: Sequence[Example]
    calibration_rows: TokenRows
    editor_recipe: Recipe
    controller_recipe: Recipe
    states_folder: Path
    states_cap_gb: float


def run_stages(
    model: PrismeForCausalLM, course: Course, seed: int, place: Workplace, until: str = "D"
) -> dict[str, Any]:
    """A record of each stage. A stage that has already finished only loads its checkpoint."""
    record = {"B": _stage_b(model, course, seed, place.part("B"))}
    if until != "B":
        recipe = course.controller_recipe
        objective = ControllerObjective(model, course.controller_material, recipe, seed)
        record["C"] = train(objective, recipe, place.part("C"))
    if until == "D":
        clock = Clock(place.part("D").folder)
        chosen = calibrate(model, course.calibration_examples, course.calibration_rows)
        on_first_rank(clock.record)
        record["D"] = clock.read() | {"complete": True, "chosen": chosen}
    model.editor.requires_grad_()
    return record


def _stage_b(
    model: PrismeForCausalLM, course: Course, seed: int, place: Workplace
) -> dict[str, Any]:
    clock, states, room = Clock(place.folder), [], course.states_cap_gb
    for rows in course.editor_material.sources:
        states.append(StateStore(model.backbone, rows, course.states_folder, room))
        room -= states[-1].stored_gb
    on_first_rank(clock.record)  # the states count as training time
    stream = Stream(
        course.editor_material, course.editor_recipe, model.config.training_budgets, seed
    )
    return train(EditorObjective(model, stream, states), course.editor_recipe, place)
