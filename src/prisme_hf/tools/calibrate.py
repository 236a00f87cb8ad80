"""`prisme calibrate`: a gate and a controller, for an editor from another trainer."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..config.study import CONTROLLER_RECIPE
from ..data.columns import Columns
from ..data.examples import Example
from ..data.prompting import Prompting, require_within_context
from ..data.rows import TokenRows
from ..data.variants import Variants
from ..data.written import read_ordinary_text, read_requests, write_ordinary_text
from ..errors import PrismeError
from ..model.backbone import context_length
from ..ranks import claimed, on_first_rank
from ..schema import validated
from ..scoring.loading import is_adapter, load_system, resolve_name
from ..scoring.system import System
from ..storage import read_json, replacing_together, write_json
from ..study.folder import SCORES
from ..tasks.partition import controller_and_calibration
from ..tasks.sources import Source, read_examples
from ..tasks.user import require_open_to_training
from ..training.calibration import calibrate as choose_thresholds
from ..training.control import ControllerObjective
from ..training.gating import fit_gate
from ..training.loop import TrainingJob, train
from ..training.recipe import Recipe
from ..training.states import StateStore
from ..training.stream import TrainingRows


def calibrate(folder: Path, data: Source, columns: Columns, steps: int) -> dict[str, Any]:
    """Fit both on half of `data`, set the thresholds on the rest, and save in place."""
    recipe = validated(Recipe, CONTROLLER_RECIPE.model_dump() | {"steps": steps})
    if not folder.is_dir():
        raise PrismeError(f"{folder} is not a model's folder")
    with claimed(Path(resolve_name(folder))):
        system = load_system(folder)
        if not system.thinks:
            raise PrismeError(f"{folder} has no PRISME editor to calibrate")
        examples = read_examples(require_open_to_training(data), system.prompting.columns(columns))
        _require_answers(examples, system.prompting)
        before = system.model.config.editor_settings()
        chosen = _train(system, examples, recipe)
        on_first_rank(lambda: _save(system, folder, before))
    return chosen


def _require_answers(examples: Sequence[Example], prompting: Prompting) -> None:
    """On plain text, an editor that answers prompts would learn that acting never pays."""
    if any(example.prompt for example in examples):
        return
    if prompting.answer_column is None:  # another trainer's, so only the file can tell
        is_for_text = len(examples[0].fields) == 1
    else:
        has_prompts = prompting.prompt_column or prompting.prompt_template
        is_for_text = prompting.answer_column == "text" and not has_prompts
    if not is_for_text:
        raise PrismeError(
            f"{examples[0].where}: the columns ({', '.join(examples[0].fields)}) give plain text "
            "and no answers; name the answers with --answer-column. For an editor that was trained "
            "on plain text, keep only the column `text`"
        )


def _train(system: System, examples: Sequence[Example], recipe: Recipe) -> dict[str, Any]:
    parts = controller_and_calibration(examples)
    context = context_length(system.backbone)
    for part in parts:
        lengths = system.prompting.encode(system.tokenizer, part).lengths
        require_within_context(part, lengths.tolist(), context)
    model = system.model
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        written = scratch / "written.safetensors"
        write_ordinary_text(written, model.backbone, system.tokenizer, system.prompting)
        requests = read_requests(written)
        assert requests
        variants = Variants(parts[0], requests, system.prompting, system.tokenizer, context)

        def states(rows: TokenRows) -> StateStore:
            return StateStore(model.backbone, rows, scratch, 0, model.editor.taps)

        learned, unseen = (states(variants.with_openings(part)) for part in parts)
        others = [read_ordinary_text(written, held_out=False), variants.other_requests()]
        reworded = states(rows) if (rows := variants.reworded()) else None
        fit_gate(model, learned, unseen, list(map(states, others)), reworded)
        objective = ControllerObjective(model, TrainingRows(learned.rows), recipe, 1, learned)
        train(objective, recipe, TrainingJob(scratch, "controller"))
        return choose_thresholds(model, unseen)


def _save(system: System, folder: Path, before: dict[str, Any]) -> None:
    """Change the editor's tensors and settings, and leave all else as it is stored."""
    weights = "adapter_model" if is_adapter(str(folder)) else "model"
    config = "adapter_config.json" if is_adapter(str(folder)) else "config.json"
    settings = system.model.config.editor_settings()
    changed = {name: value for name, value in settings.items() if value != before[name]}
    with replacing_together(folder) as scratch:
        files = sorted(folder.glob(f"{weights}*.safetensors"))
        _write_editor(system.model.editor.state_dict(), files, scratch)
        stored = json.loads((folder / config).read_bytes())
        (scratch / config).write_text(json.dumps(stored | changed, indent=2) + "\n")
        if (folder / SCORES).exists():  # those of the routers that have just changed are void
            scores = read_json(folder / SCORES)
            kept = [r for r in scores["rows"] if r["router"] in ("uniform", "random", "fixed")]
            write_json(scratch / SCORES, scores | {"rows": kept})


def _write_editor(editor: dict[str, Tensor], files: list[Path], scratch: Path) -> None:
    """Copy those of the files that hold some of the editor, with its new values in their dtype."""
    headers = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            headers[file] = (set(opened.keys()), opened.metadata())
    # Each form of model puts a prefix of its own before the editor's names.
    anchor = max((name for name in editor if name.startswith("controller.")), key=len)
    (stored_anchor,) = (key for keys, _ in headers.values() for key in keys if key.endswith(anchor))
    new = {stored_anchor.removesuffix(anchor) + name: tensor for name, tensor in editor.items()}
    for file, (keys, metadata) in headers.items():
        if own := keys & new.keys():
            tensors = load_file(file)
            tensors |= {key: new[key].to(tensors[key]).contiguous() for key in own}
            save_file(tensors, scratch / file.name, metadata)
