"""`prisme fit`: stages B to D on a user's model and data."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from ..data.examples import Columns, Example, Source, read_examples
from ..data.partition import partition
from ..data.prompting import Prompting, compile_pattern, require_fit
from ..data.rows import TokenRows
from ..errors import PrismeError, unknown
from ..evaluation.generation import Prediction, predict
from ..evaluation.statistics import Interval, paired_bootstrap
from ..evaluation.summary import summarise
from ..evaluation.system import NO_DIAL, Dial, System, load_lm, load_tokenizer, resolve_name
from ..model import PrismeForCausalLM
from ..model.backbone import context_length
from ..model.conversion import to_adapter
from ..model.settings import SETTING_NAMES, EditorSettings
from ..ranks import claimed, on_first_rank
from ..storage import FORMAT, move_into, read_json, sha256_json, write_json, write_jsonl
from ..terminal import say
from ..training.language import LanguageObjective, matched_lora
from ..training.loop import Workplace, train
from ..training.recipe import Recipe
from ..training.stages import CONTROLLER_RECIPE, Course, run_stages
from ..training.states import DEFAULT_CAP_GB
from ..training.stream import Material, Stream
from .config import explain
from .folder import SCORES
from .memory import PeakMemory
from .saving import write_system
from .systems import count_parameters
from .tables import Table, scores_table

REQUEST = "fit.json"
DIALS = (*(Dial("uniform", budget) for budget in (0, 1, 2, 4, 8)), Dial("value", 8))
LORA_EPOCHS = 3  # at most; each costs a forward and a backward pass of the backbone
_MICRO_TOKENS = 4096


@dataclass(frozen=True)
class FitResult:
    """`rows` are held-out scores, in the form of a run's results; `frozen` is the model before."""

    folder: Path
    rows: list[dict[str, Any]]
    seconds: dict[str, float]  # of training, by system
    lora_difference: Interval | None = None  # PRISME at its default dial, minus LoRA

    def __rich__(self) -> Any:
        notes = [
            f"{system} trained in {seconds:,.0f} s." for system, seconds in self.seconds.items()
        ]
        if difference := self.lora_difference:
            is_loss = self.rows[0]["exact_match"] is None
            shown = (
                f"{difference.format(digits=3)} nats"
                if is_loss
                else f"{difference.format(100)} points"
            )
            notes.append(f"PRISME (value) minus LoRA: {shown}, with a paired 95 % interval.")
        table: Table = scores_table(
            "Held out: before (frozen) and after", self.rows, " ".join(notes)
        )
        return table.__rich__()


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
    recipe = _checked(steps, batch_size, learning_rate, compare, answer_pattern, settings)
    examples = read_examples(data, columns)[:max_examples]
    parts = partition(examples, None if eval_data is None else read_examples(eval_data, columns))
    name = resolve_name(model)
    tokenizer = load_tokenizer(name)
    prompting = Prompting.for_tokenizer(tokenizer, chat)
    rows = {part: prompting.encode(tokenizer, group) for part, group in parts.items()}
    everything = [example for group in parts.values() for example in group]
    longest = max(int(group.answer_lengths.max()) for group in rows.values())
    prompting = replace(
        prompting,
        max_new_tokens=max_new_tokens or longest + max(2, longest // 4),
        answer_pattern=answer_pattern or _default_pattern(everything),
    )
    _require_answers(prompting, parts["held-out"], answer_pattern)
    request = {
        "model": name,
        "data": sha256_json([group.digest() for group in rows.values()]),
        "training": recipe.model_dump() | settings | {"seed": seed},
    }
    on_first_rank(lambda: _require_ours(out, request))
    lm = load_lm(name)
    lengths = [length for group in rows.values() for length in group.lengths.tolist()]
    require_fit(everything, lengths, context_length(lm))
    torch.manual_seed(seed)
    system = System(PrismeForCausalLM.from_backbone(lm, **settings), tokenizer, prompting)
    say(", ".join(f"{len(group):,} {part}" for part, group in parts.items()) + " examples")
    say(_loss_mask(tokenizer, rows["training"]))

    with claimed(out):
        on_first_rank(lambda: write_json(out / REQUEST, request))
        course = Course(
            Material(rows["training"]),
            Material(rows["controller"]),
            parts["calibration"],
            rows["calibration"],
            recipe,
            CONTROLLER_RECIPE.model_copy(update={"steps": min(steps, CONTROLLER_RECIPE.steps)}),
            Path(states_dir or out / "work" / "states"),
            states_cap_gb,
        )
        seconds = {"prisme": _fit_editor(system, course, seed, out)}
        scored = {
            ("frozen", NO_DIAL) if dial.budget == 0 else ("prisme", dial): group
            for dial, group in predict(system, parts["held-out"], DIALS).items()
        }
        difference = None
        if compare:
            lora = recipe.model_copy(update={"learning_rate": lora_learning_rate})
            rival, seconds["lora"] = _fit_lora(system, course.editor_material, lora, seed, out)
            scored["lora", NO_DIAL] = predict(rival, parts["held-out"], [NO_DIAL], "scoring LoRA")[
                NO_DIAL
            ]
            difference = paired_bootstrap(
                *(_scores(scored[key]) for key in (("prisme", DIALS[-1]), ("lora", NO_DIAL))),
                seed=seed,
            )
        origins = {
            key: {"system": key[0], **key[1]._asdict(), "seed": seed, "split": "held_out"}
            for key in scored
        }
        result = FitResult(
            out,
            [origins[key] | summarise(group) for key, group in scored.items()],
            seconds,
            difference,
        )
        lines = [
            origins[key] | vars(prediction) for key, group in scored.items() for prediction in group
        ]
        on_first_rank(lambda: _store(result, lines))
    return result


def _checked(
    steps: int,
    batch_size: int,
    rate: float,
    compare: str | None,
    pattern: str | None,
    settings: dict[str, Any],
) -> Recipe:
    if compare not in (None, "lora"):
        raise unknown("comparison", compare, ["lora"])
    if strange := settings.keys() - SETTING_NAMES:
        raise unknown("setting", min(strange), SETTING_NAMES)
    EditorSettings(**settings).check()
    if pattern:
        compile_pattern(pattern)
    try:
        return Recipe(
            steps=steps, batch_size=batch_size, learning_rate=rate, micro_tokens=_MICRO_TOKENS
        )
    except ValidationError as error:
        raise explain(error) from None


def _default_pattern(examples: Sequence[Example]) -> str | None:
    """The frozen model was never taught to stop, and is not marked down for going on."""
    return None if any("\n" in example.answer.strip() for example in examples) else "first-line"


def _require_answers(
    prompting: Prompting, examples: Sequence[Example], pattern: str | None
) -> None:
    for example in examples if pattern else ():
        if prompting.final_answer(example.answer) is None and len(example.answer.split()) > 1:
            raise PrismeError(
                f"{example.where}: the answer pattern {pattern!r} finds nothing in this answer"
            )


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


def _loss_mask(tokenizer: Any, rows: TokenRows) -> str:
    ids, cut = rows.row(0).tolist(), rows.prompt_lengths[0]
    prompt, answer = (tokenizer.decode(part) for part in (ids[:cut], ids[cut:]))
    return (
        f"One example as the model sees it. The loss covers what is in [[ ]]:\n{prompt}[[{answer}]]"
    )


def _fit_editor(system: System, course: Course, seed: int, out: Path) -> float:
    with PeakMemory() as memory:
        stages = run_stages(system.model, course, seed, Workplace(out / "work", "prisme"))
    record = {
        "system": "prisme",
        "seed": seed,
        "base_model": system.backbone.name_or_path,
        "added_parameters": count_parameters(system.model.editor),
        "peak_memory_mb": memory.megabytes,
        "stages": stages,
    }

    def save() -> None:
        with move_into(out, last="adapter_config.json") as scratch:
            write_system(
                scratch, to_adapter(system.model), system.tokenizer, system.prompting, record
            )

    on_first_rank(save)
    return sum(stage["seconds"] for stage in stages.values())


def _fit_lora(
    system: System, material: Material, recipe: Recipe, seed: int, out: Path
) -> tuple[System, float]:
    """It changes the backbone in memory, so it comes last."""
    steps = min(recipe.steps, -(-LORA_EPOCHS * len(material.examples) // recipe.batch_size))
    recipe = recipe.model_copy(update={"steps": steps})
    torch.manual_seed(seed)
    wanted = count_parameters(system.model.editor)
    adapted = matched_lora(system.backbone, wanted)
    trained, _ = adapted.get_nb_trainable_parameters()
    say(f"LoRA: {trained:,} parameters to PRISME's {wanted:,}, for {steps} steps")
    objective = LanguageObjective(system.backbone, Stream(material, recipe, [1], seed))
    with PeakMemory() as memory:
        stage = train(objective, recipe, Workplace(out / "work" / "lora", "lora"))
    record = {
        "system": "lora",
        "added_parameters": trained,
        "peak_memory_mb": memory.megabytes,
        "stages": {"B": stage},
    }

    def save() -> None:
        with move_into(out / "lora", last="adapter_config.json") as scratch:
            write_system(scratch, adapted, system.tokenizer, system.prompting, record)

    on_first_rank(save)
    return replace(system, model=adapted.merge_and_unload()), stage["seconds"]


def _scores(predictions: Sequence[Prediction]) -> dict[str, float]:
    """Exact match; or the loss, where there is only plain text."""
    asked = {p.id: float(p.correct) for p in predictions if p.answer is not None}
    return asked or {p.id: p.loss or 0.0 for p in predictions}


def _store(result: FitResult, predictions: list[dict[str, Any]]) -> None:
    difference = result.lora_difference and asdict(result.lora_difference)
    write_jsonl(
        result.folder / "predictions.jsonl", ({"format": FORMAT, **line} for line in predictions)
    )
    write_json(
        result.folder / "results.json",
        {"rows": result.rows, "seconds": result.seconds, "lora_difference": difference},
    )
    write_json(result.folder / SCORES, {"dataset": "held-out training data", "rows": result.rows})
