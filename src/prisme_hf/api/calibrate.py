"""`prisme calibrate`: a gate and a controller, for an editor from another trainer."""

import gc
import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..config.study import CONTROLLER_RECIPE
from ..data.columns import Columns
from ..data.examples import Example
from ..data.generated_negatives import read_ordinary_text, read_requests, write_ordinary_text
from ..data.prompting import Prompting, require_within_context
from ..data.rows import TokenRows
from ..data.variants import Variants
from ..errors import PrismeError
from ..hub.publish import loadable_files
from ..inference.loading import is_adapter, load_system, resolve_name
from ..inference.system import System
from ..model.backbone import context_length
from ..ranks import claimed, on_first_rank
from ..runs.confidence import scalings_for
from ..runs.export import has_same_weights
from ..runs.folder import ADAPTER, EARLIER, SCORES, TRAINING, is_run
from ..schema import validated
from ..storage import next_numbered, read_json, replacing, replacing_together, write_json
from ..tasks.partition import controller_and_calibration
from ..tasks.sources import Source, read_examples
from ..tasks.user import require_open_to_training
from ..training.calibration import calibrate as choose_thresholds
from ..training.control import ControllerObjective
from ..training.gating import fit_gate
from ..training.loop import TrainingContext, train
from ..training.recipe import Recipe
from ..training.states import StateStore
from ..training.stream import TrainingRows


def calibrate(
    folder: Path, data: Source, columns: Columns, steps: int
) -> tuple[dict[str, Any], Path]:
    """Fit both on half of `data`, set the thresholds on the rest, and save in place.

    Returns what was chosen, and the folder that keeps the model as it was.
    """
    recipe = validated(Recipe, CONTROLLER_RECIPE.model_dump() | {"steps": steps})
    if not folder.is_dir():
        raise PrismeError(f"{folder} is not a model's folder")
    with claimed(Path(resolve_name(folder))):
        changes = _calibrated(folder, data, columns, recipe)
        gc.collect()  # frees the model, since Windows replaces no file that is still mapped
        return changes.chosen, on_first_rank(lambda: _keep_and_save(folder, changes))


class _Changes(NamedTuple):
    editor: dict[str, Tensor]
    settings: dict[str, Any]  # those that differ from the stored ones
    chosen: dict[str, Any]
    prompting: Prompting


def _calibrated(folder: Path, data: Source, columns: Columns, recipe: Recipe) -> _Changes:
    system = load_system(folder)
    if not system.thinks:
        raise PrismeError(f"{folder} has no PRISME editor to calibrate")
    examples = read_examples(require_open_to_training(data), system.prompting.columns(columns))
    _require_answers(examples, system.prompting)
    before = system.model.config.editor_settings()
    parts = controller_and_calibration(examples)
    chosen = _train(system, parts, recipe)
    (scaling,) = scalings_for([system], parts[1])
    after = system.model.config.editor_settings()
    return _Changes(
        {name: tensor.cpu().clone() for name, tensor in system.model.editor.state_dict().items()},
        {name: value for name, value in after.items() if value != before[name]},
        chosen,
        replace(system.prompting, scaling=scaling),
    )


def _require_answers(examples: Sequence[Example], prompting: Prompting) -> None:
    """On plain text, an editor that answers prompts would learn that acting never pays."""
    has_prompts = prompting.prompt_column or prompting.prompt_template
    is_for_text = prompting.answer_column in (None, "text") and not has_prompts
    if not (is_for_text or any(example.prompt for example in examples)):
        raise PrismeError(
            f"{examples[0].where}: the columns ({', '.join(examples[0].fields)}) give plain text "
            "and no answers; name the answers with --answer-column"
        )


def _train(system: System, parts: Sequence[list[Example]], recipe: Recipe) -> dict[str, Any]:
    context = context_length(system.backbone)
    for part in parts:
        lengths = system.prompting.encode(system.tokenizer, part).lengths
        require_within_context(part, lengths.tolist(), context)
    model = system.model
    # Windows deletes no file that is still mapped.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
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
        reworded = [states(rows)] if (rows := variants.reworded()) else []
        fit_gate(model, learned, unseen, list(map(states, others)), reworded)
        objective = ControllerObjective(model, TrainingRows(learned.rows), recipe, 1, learned)
        train(objective, recipe, TrainingContext(scratch, "controller"))
        return choose_thresholds(model, unseen)


def _keep_and_save(folder: Path, changes: _Changes) -> Path:
    """A fit's folder also has a copy of its adapter for sharing, which must not fall behind."""
    earlier = next_numbered(folder / EARLIER)
    with replacing(earlier) as scratch:
        scratch.mkdir()
        for name in (*loadable_files(folder), TRAINING, SCORES):
            if (folder / name).exists():
                (scratch / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder / name, scratch / name)
    if is_run(folder) and has_same_weights(folder, folder / ADAPTER):
        _save(folder / ADAPTER, changes)
    _save(folder, changes)
    return earlier


def _save(folder: Path, changes: _Changes) -> None:
    """Change the editor's tensors and settings, and leave all else as it is stored."""
    weights = "adapter_model" if is_adapter(str(folder)) else "model"
    config = "adapter_config.json" if is_adapter(str(folder)) else "config.json"
    with replacing_together(folder) as scratch:
        files = sorted(folder.glob(f"{weights}*.safetensors"))
        _write_editor(changes.editor, files, scratch)
        stored = json.loads((folder / config).read_bytes())
        (scratch / config).write_text(json.dumps(stored | changes.settings, indent=2) + "\n")
        changes.prompting.save(scratch)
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
