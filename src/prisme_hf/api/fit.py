"""`prisme fit`: a study of a user's model and data, with the adapter at the top of its folder."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import DatasetDict
from peft import PeftConfig, PeftModel
from rich.console import Group
from rich.text import Text
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..config.study import StudyConfig
from ..data.columns import Columns
from ..data.examples import Example, canonical
from ..data.prompting import ONE_LINE, Prompting, require_within_context
from ..data.rows import TokenRows
from ..errors import PrismeError
from ..evaluation.prediction import Score
from ..evaluation.statistics import Interval
from ..inference.loading import (
    base_of,
    is_adapter,
    load_lm,
    load_model,
    load_tokenizer,
    load_words,
    resolve_name,
)
from ..methods.registry import BACKBONE, SUBJECT, check_systems
from ..migrate import filled, has_gate, require_same_tokens
from ..model import PrismeAdapterConfig
from ..model.backbone import context_length, require_supported
from ..model.settings import SHAPE_NAMES
from ..ranks import claimed, on_first_rank
from ..report.build import Report
from ..runs.export import export
from ..runs.folder import ADAPTER, Run
from ..runs.report import grouping, write_report
from ..runs.resuming import claim, stored_config
from ..runs.run import run_stages
from ..runs.score import scored_jobs
from ..schema import validated
from ..storage import read_json_if_any, write_json
from ..tasks.metrics import Metric, Scorer
from ..tasks.partition import HELD_OUT
from ..tasks.sources import IN_MEMORY, Source, source_name
from ..tasks.spans import is_copied
from ..tasks.user import LATEST_VERSION, UserTask
from ..terminal import say
from .fit_base import Base, find_base
from .fit_defaults import FEWEST_STEPS, default_sections, steps_for

MAX_SEEDS = 100
_OPTIONS = "work/options.json"  # what a later call keeps, though it decides no result
_DEFAULTS: dict[str, Any] = {
    "name": "fit",
    "seeds": [1],
    "task": {"version": LATEST_VERSION},
    "systems": [BACKBONE, SUBJECT],
    "adapter_training": {"batch_size": 32, "learning_rate": 1e-3},
}


@dataclass(frozen=True)
class FitResult:
    """`rows` are held-out scores, in the form of a run's results; `frozen` is the model before."""

    folder: Path
    rows: list[Score]
    seconds: dict[str, float]  # of training one seed, by system
    lora_difference: Interval | None = None  # PRISME at its default dial, minus LoRA
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    _report: Report | None = field(default=None, repr=False, compare=False)

    @property
    def adapter(self) -> Path:
        """The folder to share, which holds the adapter and none of the data."""
        return self.folder / ADAPTER

    def __rich__(self) -> Any:
        parts = self._report.summary if self._report else ()
        return Group(*(Text(part) if isinstance(part, str) else part for part in parts))


def fit(
    model: str | os.PathLike[str] | PreTrainedModel | PeftModel | None,
    data: Source,
    out: str | os.PathLike[str],
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    eval_data: Source | Mapping[str, Source] | None = None,
    max_examples: int | None = None,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    answer_pattern: str | None = None,
    max_new_tokens: int | None = None,
    chat: bool | None = None,
    compare: str | Sequence[str] | None = None,
    lora_learning_rate: float | None = None,
    states_dir: str | os.PathLike[str] | None = None,
    states_cap_gb: float | None = None,
    seeds: int | None = None,
    metrics: Sequence[Metric] = (),
    dtype: str | None = None,
    prompt_template: str | None = None,
    all_turns: bool | None = None,
    init_from: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    encoding: str | None = None,
    group_by: str | None = None,
    open_answers: bool | None = None,
    **settings: Any,
) -> FitResult:
    """Train an adapter into `out`, or go on where the same call stopped.

    `model` is a name or a loaded model, perhaps with a LoRA; `tokenizer` replaces a loaded one's.
    `data` is a file, a folder, a Hub dataset, "suite" or a list of rows; `eval_data` is one too, or
    several by name. Each system in `compare` trains beside PRISME, at `seeds` seeds that count up
    from `seed`. `init_from` is an adapter to train further, which brings its backbone, its dtype
    and its way of prompting. `group_by` names a column by which the report breaks scores down.
    `open_answers` holds answers neither to labels nor to spans. Other keywords set the editor.

    Whatever is left out keeps the value that it had when `out` was last fitted.
    """
    out = Path(out)
    stored = on_first_rank(lambda: stored_config(out))
    if stored and not stored.task:
        raise PrismeError(f"{out} holds a run on the suite; choose a new folder")
    start = resolve_name(init_from) if init_from else None
    if model is None and not (start or stored):
        raise PrismeError("name a model with --model, or an adapter to go on with --init-from")
    inherited = _inherited(start, settings) if start else {}
    model = base_of(start) if model is None and start else model
    base = None if model is None else find_base(model, tokenizer, out)
    if getattr(model, "dtype", None) == torch.bfloat16:
        dtype = dtype or "bfloat16"
    earlier = stored.model_dump() if stored else filled(inherited, _DEFAULTS)
    all_seeds = _seeds(seed, seeds, earlier["seeds"])
    rivals = compare.replace(",", " ").split() if isinstance(compare, str) else compare
    splits = _named_splits(eval_data, stored)
    Columns(prompt_column, answer_column, prompt_template)  # which refuses those that conflict
    spec = _named(
        data=source_name(data),
        max_examples=max_examples,
        answer_column=answer_column,
        all_turns=all_turns,
        answer_pattern=answer_pattern,
        max_new_tokens=max_new_tokens,
        chat=chat,
        encoding=encoding,
        open_answers=open_answers,
    )
    if prompt_column or prompt_template:  # either replaces the other
        spec |= {"prompt_column": prompt_column, "prompt_template": prompt_template}
    name = str(base.folder) if isinstance(base, Base) else base and source_name(base)
    named = _named(
        seeds=all_seeds,
        systems=None if rivals is None else list(dict.fromkeys([BACKBONE, SUBJECT, *rivals])),
        task=spec,
        backbone=_named(pretrained=name, seed=all_seeds[0], dtype=dtype),
        editor=settings,
        init_from=start,
        adapter_training=_named(steps=steps, batch_size=batch_size, learning_rate=learning_rate),
        lora=_named(learning_rate=lora_learning_rate),
        states_cap_gb=states_cap_gb,
    )
    chosen = filled(named, earlier)
    chosen["task"]["eval_data"] = {name: source_name(source) for name, source in splits.items()}
    config, task = _configured(chosen, out, (data, splits), Scorer(metrics))
    options = read_json_if_any(out / _OPTIONS)
    options |= _named(states_dir=states_dir and str(Path(states_dir).resolve()), group_by=group_by)
    if options.get("group_by"):
        grouping(task, options["group_by"])  # to refuse an unknown column before any training
    if isinstance(base, Base):
        on_first_rank(base.store)
    rows = _checked_rows(task, config)
    require_same_tokens(out, [part.digest() for part in rows.values()])
    run = Run(out, config, task, Path(options["states_dir"]) if options.get("states_dir") else None)
    on_first_rank(lambda: claim(run))
    with claimed(out):
        on_first_rank(lambda: write_json(out / _OPTIONS, options))
        run_stages(run)
        return on_first_rank(lambda: _conclude(run, options.get("group_by")))


def _named(**options: Any) -> dict[str, Any]:
    """Those that the caller did not leave out."""
    return {name: value for name, value in options.items() if value is not None}


def _seeds(first: int | None, count: int | None, earlier: Sequence[int]) -> list[int]:
    if count is not None and not 1 <= count <= MAX_SEEDS:
        raise PrismeError(f"seeds is how many to train, from 1 to {MAX_SEEDS}, not {count}")
    if first in (None, earlier[0]) and count is None:
        return list(earlier)
    first = earlier[0] if first is None else first
    return list(range(first, first + (count or len(earlier))))


def _configured(
    chosen: dict[str, Any], out: Path, sources: tuple[Source, Mapping[str, Source]], scorer: Scorer
) -> tuple[StudyConfig, UserTask]:
    """With defaults that suit the data, for all that is not `chosen`."""
    recipe = chosen["adapter_training"]
    batch_size = recipe["batch_size"]
    is_gated = has_gate(chosen["editor"])
    config = validated(
        StudyConfig, filled(chosen, default_sections(FEWEST_STEPS, batch_size, is_gated))
    )
    check_systems(config)  # settings are refused before any data is read
    assert config.task
    task = UserTask(out / "data" / "task", config.task, config.data, scorer, sources)
    training = task.examples["training"]
    steps = recipe.get("steps") or steps_for(len(training), batch_size)
    defaults = default_sections(steps, batch_size, is_gated, training)
    config = validated(StudyConfig, filled(chosen, defaults))
    task.use = config.data
    return config, task


def _inherited(adapter: str, settings: dict[str, Any]) -> dict[str, Any]:
    """What a fit takes over from the adapter that it trains further. Its sizes cannot change."""
    config = PeftConfig.from_pretrained(adapter) if is_adapter(adapter) else None
    if not isinstance(config, PrismeAdapterConfig):
        raise PrismeError(f"{adapter} is not a PRISME adapter")
    sizes = {name: value for name, value in config.editor_settings().items() if name in SHAPE_NAMES}
    if changed := [name for name in sizes if settings.get(name, sizes[name]) != sizes[name]]:
        raise PrismeError(f"{adapter} has {changed[0]} {sizes[changed[0]]}, which cannot change")
    prompting = load_words(adapter)[1]
    pattern = prompting.answer_pattern
    return {
        "editor": {"training_budgets": config.training_budgets, "window": config.window} | sizes,
        "backbone": {"dtype": prompting.dtype},
        "task": {
            "prompt_template": prompting.prompt_template,
            "answer_pattern": None if pattern == ONE_LINE else pattern,  # which the data decides
            "chat": prompting.chat,
            "separator": prompting.separator or None,
            "earlier_columns": prompting.columns(Columns()).trained,
            "earlier_labels": prompting.labels,
        },
    }


def _named_splits(eval_data: Any, stored: StudyConfig | None) -> Mapping[str, Source]:
    if eval_data is None:
        splits = stored.task.eval_data if stored and stored.task else {}
        if IN_MEMORY in splits.values():
            raise PrismeError("this fit was scored on rows in memory; pass that eval_data again")
        return splits
    is_named = isinstance(eval_data, Mapping) and not isinstance(eval_data, DatasetDict)
    return eval_data if is_named else {HELD_OUT: eval_data}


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
    window = config.editor.get("window") or math.inf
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
    _tell_of_answers(prompting, task.examples["training"])
    return rows


def _tell_of_answers(prompting: Prompting, examples: Sequence[Example]) -> None:
    if count := len(prompting.labels):
        say(f"Each answer will be one of {count:,} labels; --open-answers allows any.")
    elif prompting.spans:
        listed = list(map(canonical, prompting.other_answers))
        others = "".join(f" or {answer!r}" for answer in listed)
        sample = examples[:1000]
        rest = sum(not (is_copied(e) or canonical(e.answer) in listed) for e in sample) / len(
            sample
        )
        unreachable = f", which {rest:.1%} of the training answers are not" if rest else ""
        held_to = f"a span of its prompt{others}{unreachable}"
        say(f"Each answer will be {held_to}; --open-answers allows any.")


def _conclude(run: Run, group_by: str | None) -> FitResult:
    report = write_report(run, group_by=group_by)
    export(run, scored_jobs(run))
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
