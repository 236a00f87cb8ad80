"""`prisme calibrate`: stages C and D alone, for an editor that another trainer has trained."""

import tempfile
from pathlib import Path
from typing import Any

from peft import PeftConfig

from ..config.study import CONTROLLER_RECIPE
from ..data.columns import Columns
from ..data.prompting import require_fit
from ..errors import PrismeError
from ..model.backbone import context_length
from ..model.conversion import to_adapter
from ..ranks import on_first_rank
from ..schema import validated
from ..scoring.loading import is_adapter, load_system
from ..scoring.system import System
from ..storage import move_into, read_json, write_json
from ..study.folder import SCORES
from ..tasks.partition import halves
from ..tasks.sources import Source, read_examples
from ..tasks.user import require_open_to_training
from ..training.calibration import calibrate as choose_thresholds
from ..training.control import ControllerObjective
from ..training.loop import TrainingJob, train
from ..training.recipe import Recipe
from ..training.stream import TrainingRows


def calibrate(folder: Path, data: Source, columns: Columns, steps: int) -> dict[str, Any]:
    """Train the controller on half of `data`, set the thresholds on the rest, and save in place."""
    recipe = validated(Recipe, CONTROLLER_RECIPE.model_dump() | {"steps": steps})
    if not folder.is_dir():
        raise PrismeError(f"{folder} is not a model's folder")
    system = load_system(folder)
    if not system.thinks:
        raise PrismeError(f"{folder} has no PRISME editor to calibrate")
    columns = columns.or_template(system.prompting.prompt_template)
    parts = halves(read_examples(require_open_to_training(data), columns))
    rows = [system.prompting.encode(system.tokenizer, part) for part in parts]
    for part, encoded in zip(parts, rows, strict=True):
        require_fit(part, encoded.lengths.tolist(), context_length(system.backbone))
    objective = ControllerObjective(system.model, TrainingRows(rows[0]), recipe, seed=1)
    with tempfile.TemporaryDirectory() as scratch:
        train(objective, recipe, TrainingJob(Path(scratch), "controller"))
    chosen = choose_thresholds(system.model, rows[1], may_fall_back=True)
    on_first_rank(lambda: _save(system, folder))
    return chosen


def _save(system: System, folder: Path) -> None:
    config = "adapter_config.json" if is_adapter(str(folder)) else "config.json"
    with move_into(folder, last=config) as scratch:
        if is_adapter(str(folder)):
            _save_adapter(system, folder, scratch)
        else:
            system.model.save_pretrained(scratch)
        if (folder / SCORES).exists():  # those of the routers that have just changed are void
            scores = read_json(folder / SCORES)
            kept = [r for r in scores["rows"] if r["router"] in ("uniform", "random", "fixed")]
            write_json(scratch / SCORES, scores | {"rows": kept})


def _save_adapter(system: System, folder: Path, scratch: Path) -> None:
    adapted = to_adapter(system.model)
    adapted.active_peft_config.stop_token_ids = PeftConfig.from_pretrained(folder).stop_token_ids
    adapted.save_pretrained(scratch)
    (scratch / "README.md").unlink(missing_ok=True)  # PEFT's blank form
