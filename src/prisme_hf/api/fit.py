"""`fit`, and the one list of its options.

The command line's flags, the config's keys and the API reference are all read from this signature.
So that `prisme fit --help` is instant, nothing heavy is imported until it is called.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

if TYPE_CHECKING:
    from peft import PeftModel
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from ..fitting.result import FitResult
    from ..tasks.metrics import Metric
    from ..tasks.sources import Source

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Option:
    help: str
    key: str | None = None  # in a study's config, if the value goes there as it is
    flag: str | None = None  # by default, the option's own name
    flag_type: Any = None  # on the command line, if that takes less than Python does
    min: float | None = None
    max: float | None = None


def fit(
    model: Annotated[
        "Folder | PreTrainedModel | PeftModel | None",
        Option("A causal LM, or a LoRA on one; with --init-from, that adapter's.", flag_type=str),
    ],
    data: Annotated["Source", Option("A file, a folder, a Hub dataset or 'suite'.", flag_type=str)],
    out: Annotated[Folder, Option("Gets the adapter, its scores and its report.", flag_type=Path)],
    *,
    steps: Annotated[
        int | None,
        Option(
            "Training steps. The part that follows chains gets up to 4 times as many.",
            "adapter_training.steps",
            min=1,
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option("By default 32.", "adapter_training.batch_size", min=1)
    ] = None,
    learning_rate: Annotated[
        float | None, Option("By default 0.001.", "adapter_training.learning_rate")
    ] = None,
    seed: Annotated[
        int | None, Option("The first seed; by default 1.", min=0, max=2**31 - 1)
    ] = None,
    eval_data: Annotated[
        "Source | Mapping[str, Source] | None",
        Option("Splits to score; by default a tenth of the data.", flag_type=list[str]),
    ] = None,
    max_examples: Annotated[
        int | None, Option("Use only the first so many.", "task.max_examples", min=1)
    ] = None,
    prompt_column: Annotated[str | None, Option("Needed only if it has an unusual name.")] = None,
    answer_column: Annotated[
        str | None, Option("Needed only if it has an unusual name.", "task.answer_column")
    ] = None,
    answer_pattern: Annotated[
        str | None,
        Option(
            "Finds the final answer: '####', 'boxed', or a regular expression.",
            "task.answer_pattern",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None, Option("The longest answer.", "task.max_new_tokens", min=1, max=100_000)
    ] = None,
    chat: Annotated[
        bool | None, Option("Use the model's chat template; by default if it has one.", "task.chat")
    ] = None,
    compare: Annotated[
        str | Sequence[str] | None,
        Option("Systems to train beside it: lora-tuned, lora, five-shot, ...", flag_type=list[str]),
    ] = None,
    lora_learning_rate: Annotated[
        float | None, Option("Of 'lora'; by default 0.002.", "lora.learning_rate", min=1e-9)
    ] = None,
    states_dir: Annotated[
        Folder | None,
        Option("Keep the backbone's states here, and not in the cache.", flag_type=Path),
    ] = None,
    states_cap_gb: Annotated[
        float | None,
        Option("States past it are recomputed; by default 20.", "states_cap_gb", min=0),
    ] = None,
    seeds: Annotated[int | None, Option("How many seeds to train; by default 1.")] = None,
    metrics: Annotated[
        "Sequence[Metric]",
        Option("Of `evaluate`, or FILE.py:FUNCTION.", flag="--metric", flag_type=list[str]),
    ] = (),
    dtype: Annotated[
        str | None, Option("Of the backbone: float32, bfloat16, int8 or int4.", "backbone.dtype")
    ] = None,
    prompt_template: Annotated[
        str | None, Option(r"Builds the prompt from columns, as in '{context}\n{question}'.")
    ] = None,
    all_turns: Annotated[
        bool | None,
        Option(
            "Train on every assistant turn, not only the last.", "task.all_turns", "--all-turns"
        ),
    ] = None,
    init_from: Annotated[
        Folder | None, Option("An adapter to train further.", flag_type=str)
    ] = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    encoding: Annotated[
        str | None,
        Option("Of text files that are not Unicode; Excel's usually need cp1252.", "task.encoding"),
    ] = None,
    group_by: Annotated[str | None, Option("Break scores and actions down by this column.")] = None,
    open_answers: Annotated[
        bool | None,
        Option(
            "Write free text, even where the training answers are labels or spans of the prompt.",
            "task.open_answers",
            "--open-answers/--closed-answers",
        ),
    ] = None,
    max_minutes: Annotated[
        float | None, Option("Train less, so as to end within this time.", min=0)
    ] = None,
    width: Annotated[
        int | None, Option("Of the editor's attention layer.", "editor.width", min=1)
    ] = None,
    window: Annotated[
        int | None,
        Option("Follow chains only in the last so many tokens.", "editor.window", min=1),
    ] = None,
    training_budgets: Annotated[
        list[int] | None,
        Option("Each step draws one of these.", "editor.training_budgets", "--training-budget"),
    ] = None,
    on_lora: Annotated[
        bool | None,
        Option("Tune a LoRA first, and fit the editor on top of it.", flag="--on-lora"),
    ] = None,
    **settings: Any,
) -> "FitResult":
    """Train an adapter on your model and data, and score it on held-out rows.

    Called again on the same `out`, it goes on where it stopped, and keeps every setting that is
    left out.

    In Python, `model` may be a loaded model, whose tokenizer `tokenizer` replaces. `data` may be a
    list of rows or a `Dataset`, and `eval_data` one of those, or several by name. `metrics` may
    hold functions. Other keywords are settings of the editor.

    The result has `adapter`, the folder to share, and `rows`, the held-out scores. Printed, it is
    the summary.
    """
    given = dict(locals())
    from ..fitting.run import run_fit

    keys = {option.key: given[name] for name, option in OPTIONS.items() if option.key}
    return run_fit(given, keys)


OPTIONS: dict[str, Option] = {
    name: option
    for name, parameter in signature(fit).parameters.items()
    for option in get_args(parameter.annotation)
    if isinstance(option, Option)
}
