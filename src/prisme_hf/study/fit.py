"""`prisme fit`: a study of a user's model and data, with the adapter at the top of its folder."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from rich.console import Group
from rich.text import Text
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config.study import StudyConfig
from ..data.columns import Columns
from ..data.prompting import Prompting, require_within_context
from ..data.rows import TokenRows
from ..errors import PrismeError
from ..migrate import filled, has_gate, require_same_tokens
from ..model import PrismeAdapterConfig
from ..model.backbone import context_length, require_supported
from ..model.settings import SHAPE_NAMES
from ..ranks import claimed, on_first_rank
from ..report.build import Report
from ..schema import validated
from ..scoring.loading import (
    base_of,
    is_adapter,
    load_lm,
    load_model,
    load_tokenizer,
    load_words,
    resolve_name,
)
from ..scoring.prediction import Score
from ..scoring.statistics import Interval
from ..systems.registry import BACKBONE, SUBJECT, check_systems
from ..tasks.metrics import Metric, Scorer
from ..tasks.partition import HELD_OUT
from ..tasks.sources import Source, source_name
from ..tasks.user import ONE_LINE, UserTask
from ..terminal import say
from ..training.states import DEFAULT_CAP_GB
from .export import export
from .fit_base import Base, find_base
from .fit_defaults import FEWEST_STEPS, default_sections, steps_for
from .folder import Run
from .report import grouping, write_report
from .resuming import claim, stored_config
from .run import run_stages
from .score import scored_jobs

MAX_SEEDS = 100


@dataclass(frozen=True)
class FitResult:
    """`rows` are held-out scores, in the form of a run's results; `frozen` is the model before."""

    folder: Path
    rows: list[Score]
    seconds: dict[str, float]  # of training one seed, by system
    lora_difference: Interval | None = None  # PRISME at its default dial, minus LoRA
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    _report: Report | None = field(default=None, repr=False, compare=False)

    def __rich__(self) -> Any:
        parts = self._report.summary if self._report else ()
        return Group(*(Text(part) if isinstance(part, str) else part for part in parts))


def fit(
    model: str | os.PathLike[str] | PreTrainedModel | PeftModel | None,
    data: Source,
    out: str | os.PathLike[str],
    *,
    steps: int | None = None,
    batch_size: int = 32,
    learning_rate: float = 1e-3,
    seed: int = 1,
    eval_data: Source | Mapping[str, Source] | None = None,
    max_examples: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    answer_pattern: str | None = None,
    max_new_tokens: int | None = None,
    chat: bool | None = None,
    compare: str | Sequence[str] | None = None,
    lora_learning_rate: float = 2e-3,
    states_dir: str | os.PathLike[str] | None = None,
    states_cap_gb: float = DEFAULT_CAP_GB,
    seeds: int = 1,
    metrics: Sequence[Metric] = (),
    dtype: str | None = None,
    prompt_template: str | None = None,
    all_turns: bool = False,
    init_from: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    encoding: str | None = None,
    group_by: str | None = None,
    **settings: Any,
) -> FitResult:
    """Train an adapter into `out`, or go on where the same call stopped.

    `model` is a name or a loaded model, perhaps with a LoRA; `tokenizer` replaces a loaded one's.
    `data` is a file, a folder, a Hub dataset, "suite" or a list of rows; `eval_data` is one too, or
    several by name. Each system in `compare` trains beside PRISME, at `seeds` seeds that count up
    from `seed`. `init_from` is an adapter to train further, which brings its backbone, its dtype
    and its way of prompting. `group_by` names a column by which the report breaks scores down.
    Other keywords set the editor.
    """
    out = Path(out)
    start = resolve_name(init_from) if init_from else None
    editor = _inherited(start, settings) if start else settings
    earlier = load_words(start)[1] if start else Prompting()
    if model is None and start is None:
        raise PrismeError("name a model with --model, or an adapter to go on with --init-from")
    base = find_base(base_of(str(start)) if model is None else model, tokenizer, out)
    name = str(base.folder) if isinstance(base, Base) else source_name(base)
    if getattr(model, "dtype", None) == torch.bfloat16:
        dtype = dtype or "bfloat16"
    if not 1 <= seeds <= MAX_SEEDS:
        raise PrismeError(f"seeds is how many to train, from 1 to {MAX_SEEDS}, not {seeds}")
    rivals = compare.replace(",", " ").split() if isinstance(compare, str) else compare or ()
    splits = _named_splits(eval_data)
    columns = earlier.columns(Columns(prompt_column, answer_column, prompt_template))
    if answer_pattern is None and earlier.answer_pattern != ONE_LINE:  # which the data decides
        answer_pattern = earlier.answer_pattern
    spec = {
        "data": source_name(data),
        "eval_data": {name: source_name(source) for name, source in splits.items()},
        "max_examples": max_examples,
        "prompt_column": prompt_column,
        "answer_column": answer_column,
        "prompt_template": columns.template,
        "all_turns": all_turns,
        "answer_pattern": answer_pattern,
        "max_new_tokens": max_new_tokens,
        "chat": earlier.chat if start and chat is None else chat,
        "separator": earlier.separator or None,
        "encoding": encoding,
        "earlier_columns": columns.trained,
        "earlier_labels": earlier.labels,
    }
    recipe = {"batch_size": batch_size, "learning_rate": learning_rate}
    chosen = {
        "name": "fit",
        "seeds": list(range(seed, seed + seeds)),
        "systems": list(dict.fromkeys([BACKBONE, SUBJECT, *rivals])),
        "task": spec,
        "backbone": {"pretrained": name, "seed": seed, "dtype": dtype or earlier.dtype},
        "editor": editor,
        "init_from": start,
        "adapter_training": recipe if steps is None else recipe | {"steps": steps},
        "lora": {"learning_rate": lora_learning_rate} if "lora" in rivals else {},
        "states_cap_gb": states_cap_gb,
    }

    def configured(defaults: dict[str, Any]) -> StudyConfig:
        return validated(StudyConfig, filled(chosen, defaults))

    config = configured(default_sections(FEWEST_STEPS, batch_size, has_gate(editor)))
    check_systems(config)  # settings are refused before any data is read
    assert config.task
    sources = (data, splits)
    task = UserTask(out / "data" / "task", config.task, config.data, Scorer(metrics), sources)
    enough = steps_for(len(task.examples["training"]), batch_size)
    length = fmean(len(example.answer) for example in task.examples["training"])
    config = configured(default_sections(steps or enough, batch_size, has_gate(editor), length))
    if group_by:
        grouping(task, group_by)  # to refuse an unknown column before any training
    if stored := on_first_rank(lambda: stored_config(out)):
        if not stored.task:
            raise PrismeError(f"{out} holds a run on the suite; choose a new folder")
        # What the caller does not choose stays as it began, whatever today's defaults are.
        spec["separator"] = stored.task.separator
        config = configured(stored.model_dump(exclude={"task"}))
    assert config.task
    task.spec = config.task
    task.use = config.data
    if isinstance(base, Base):
        on_first_rank(base.store)
    rows = _checked_rows(task, config)
    require_same_tokens(out, [part.digest() for part in rows.values()])
    run = Run(out, config, task, Path(states_dir) if states_dir else None)
    on_first_rank(lambda: claim(run))
    with claimed(out):
        run_stages(run)
        return on_first_rank(lambda: _conclude(run, group_by))


def _inherited(adapter: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The adapter's own sizes, which cannot change, and any other `settings`."""
    config = PeftConfig.from_pretrained(adapter) if is_adapter(adapter) else None
    if not isinstance(config, PrismeAdapterConfig):
        raise PrismeError(f"{adapter} is not a PRISME adapter")
    sizes = {name: value for name, value in config.editor_settings().items() if name in SHAPE_NAMES}
    if changed := [name for name in sizes if settings.get(name, sizes[name]) != sizes[name]]:
        raise PrismeError(f"{adapter} has {changed[0]} {sizes[changed[0]]}, which cannot change")
    kept = {"training_budgets": config.training_budgets, "window": config.window}
    return kept | settings | sizes


def _named_splits(eval_data: Any) -> Mapping[str, Source]:
    if isinstance(eval_data, Mapping):
        return eval_data
    return {} if eval_data is None else {HELD_OUT: eval_data}


def _checked_rows(task: UserTask, config: StudyConfig) -> dict[str, TokenRows]:
    """Each part as tokens. Bad data, and then a bad model, are refused before any writing."""
    everything = [example for part in task.examples.values() for example in part]
    answers = [example.answer.strip() for example in everything[:8] if example.prompt]
    if answers:
        task.scorer(answers, answers)
    name = resolve_name(str(config.backbone.pretrained))
    tokenizer = load_tokenizer(name)
    prompting = task.prompting(tokenizer)
    rows = {part: prompting.encode(tokenizer, group) for part, group in task.examples.items()}
    lm = load_lm(name, config.backbone.dtype)
    require_supported(lm)
    if config.init_from:
        load_model(config.init_from, backbone=lm)  # which refuses another backbone's adapter
    lengths = [length for part in rows.values() for length in part.lengths.tolist()]
    require_within_context(everything, lengths, context_length(lm))
    largest = max(int(part.ids.max()) for part in rows.values())
    if largest >= lm.get_input_embeddings().num_embeddings:
        token = tokenizer.decode([largest])
        raise PrismeError(f"{name} has no embedding for its tokenizer's token {token!r}")

    training = rows["training"]
    if (reach := config.data.adapter_items) < len(training):
        say(f"these steps reach {reach:,} of {len(training):,} training examples")
    window = config.editor.get("window", math.inf)
    if longer := int((training.prompt_lengths > window).sum()):
        say(
            f"{longer:,} prompts are longer than {window} tokens. All of their text can be copied, "
            f"but chains of facts are followed only in the last {window}; --window takes in more"
        )
    prompt, answer = map(tokenizer.decode, training.pair(0))
    counts = {part: len(group) for part, group in rows.items()}
    if task.shares_validation:
        counts["training"] += counts.pop("controller")
    sizes = ", ".join(f"{count:,} {part.replace('_', '-')}" for part, count in counts.items())
    say(f"{sizes} examples. One as the model sees it, with the loss on what is in [[ ]]:")
    say(f"{prompt}[[{answer}]]")
    return rows


def _conclude(run: Run, group_by: str | None) -> FitResult:
    report = write_report(run, group_by=group_by)
    export(run)
    results = report.results
    difference = results["lora_difference"]
    return FitResult(
        run.folder,
        [row for row in results["rows"] if (row["system"], row["seed"]) in scored_jobs(run)],
        results["seconds"],
        difference and Interval(**difference),
        results["comparisons"],
        report,
    )
