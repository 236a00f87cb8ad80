"""Commands that make or share an adapter: fit, calibrate, publish."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from ..errors import PrismeError
from .checks import require_examples, require_known, require_model, require_sources
from .shared import (
    AnswerPattern,
    Column,
    Dtype,
    Encoding,
    GroupBy,
    MaxNewTokens,
    Metrics,
    OpenAnswers,
    Plugins,
    PromptTemplate,
    ProtocolFolder,
    show,
)

Size = Annotated[int | None, Option(min=1, help="Of the editor; see docs/method.md.")]


def fit(
    context: Context,
    data: Annotated[str, Option(help="A file, a folder, a Hub dataset, or 'suite'.")],
    out: Annotated[Path, Option(help="Gets the adapter, its scores and its report.")],
    model: Annotated[
        str | None, Option(help="A causal LM, or a LoRA on one; with --init-from, that adapter's.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Of the glance; the marks get up to 4 times as many.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="By default 32.")] = None,
    learning_rate: Annotated[float | None, Option(help="By default 0.001.")] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**31 - 1, help="The first seed; by default 1.")
    ] = None,
    seeds: Annotated[int | None, Option(help="How many seeds to train; by default 1.")] = None,
    eval_data: Annotated[
        list[str] | None,
        Option(help="Held-out rows; by default a tenth of the data. Repeat it for more splits."),
    ] = None,
    max_examples: Annotated[int | None, Option(min=1, help="Use only the first so many.")] = None,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
    encoding: Encoding = None,
    group_by: GroupBy = None,
    answer_pattern: AnswerPattern = None,
    open_answers: OpenAnswers = None,
    max_new_tokens: MaxNewTokens = None,
    chat: Annotated[
        bool | None, Option(help="By default, if the model has a chat template.")
    ] = None,
    all_turns: Annotated[
        bool | None, Option("--all-turns", help="Train on every assistant turn, not only the last.")
    ] = None,
    init_from: Annotated[str | None, Option(help="An adapter to train further.")] = None,
    compare: Annotated[
        list[str] | None,
        Option(help="Systems to train beside it: lora-tuned, lora, five-shot, recurrent, ..."),
    ] = None,
    metrics: Metrics = None,
    plugin: Plugins = None,
    dtype: Dtype = None,
    lora_learning_rate: Annotated[
        float | None, Option(min=1e-9, help="Of 'lora'; by default 0.002.")
    ] = None,
    states_dir: Annotated[
        Path | None, Option(help="Keep the backbone's states here, and not in the cache.")
    ] = None,
    states_cap_gb: Annotated[
        float | None, Option(min=0, help="States past it are recomputed; by default 20.")
    ] = None,
    width: Size = None,
    window: Annotated[
        int | None, Option(min=1, help="Chains of facts are followed in the last so many tokens.")
    ] = None,
    training_budgets: Annotated[
        list[int] | None, Option("--training-budget", help="Repeat it; by default 3, 4, 5 and 6.")
    ] = None,
) -> None:
    """Train an adapter on your model and data, and score it on held-out rows.

    Called again on the same --out, it keeps every setting that is left out.
    """
    splits = _named_splits(eval_data or [])
    require_known(context.params)
    require_sources(data, *splits.values())
    if not (init_from or out.exists()):  # which would bring columns of their own
        require_examples(data, context.params)
    from ..api.fit import fit as train
    from ..methods.registry import load_plugins

    load_plugins(plugin or ())
    # Each flag is the keyword of `prisme_hf.fit` that has its name.
    options = context.params | {"eval_data": splits or None, "plugin": None}
    options["compare"] = ",".join(compare) if compare else None
    given: dict[str, Any] = {
        k: value for k, value in options.items() if value not in (None, (), [])
    }
    result = train(given.pop("model", None), **given)
    show(result, f"The adapter is in {result.adapter}. Share only that: the rest holds your rows.")
    show(f"More scores, and wrong answers: {out / 'report.html'}")
    show(f"Next: prisme predict {shlex.quote(str(out))} --data PROMPTS.jsonl --out ANSWERS.jsonl")


def _named_splits(sources: list[str]) -> dict[str, str]:
    from ..tasks.partition import HELD_OUT

    names = [HELD_OUT, *(re.sub(r"\W+", "_", Path(source).stem) for source in sources[1:])]
    if len(set(names)) < len(names):
        raise PrismeError(
            "further splits are named after their files, so give those different names"
        )
    return dict(zip(names, sources, strict=False))


def calibrate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model or an adapter; it is changed.")],
    data: Annotated[str, Option(help="Examples that the editor was not trained on.")],
    steps: Annotated[int, Option(help="Of the controller's training.")] = 600,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
    encoding: Encoding = None,
) -> None:
    """Give an editor from another trainer its controller and thresholds."""
    require_model(str(folder))
    require_sources(data)
    from ..api.calibrate import calibrate as run_stages
    from ..data.columns import Columns

    columns = Columns(prompt_column, answer_column, prompt_template, encoding=encoding)
    chosen, earlier = run_stages(folder, data, columns, steps)
    value = chosen["value"]
    show(
        f"Saved in {folder}. On the calibration rows, the controller takes "
        f"{value['mean_actions']:.1f} actions a token, for {value['exact_match']:.1%} exact match.",
        f"The model as it was before is in {earlier}.",
        f"Next: prisme eval {shlex.quote(str(folder))} --eval-data HELD_OUT.jsonl",
    )


def publish(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model, an adapter or a suite.")],
    repo: Annotated[str, Argument(metavar="REPO", help="OWNER/NAME on the Hub.")],
    private: Annotated[bool, Option("--private")] = False,
    base_model: Annotated[
        str | None, Option(help="The Hub name of a backbone loaded from a folder.")
    ] = None,
    licence: Annotated[
        str | None, Option("--licence", "--license", help="A Hub identifier, such as mit.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Write the files to --out instead.")] = False,
    out: Path | None = None,
    protocol: ProtocolFolder = None,
) -> None:
    """Publish to the Hugging Face Hub, with a card."""
    if dry_run != bool(out):
        raise PrismeError("--dry-run and --out go together")
    from ..hub.publish import push_to_hub

    show(
        push_to_hub(
            folder,
            repo,
            private=private,
            base_model=base_model,
            licence=licence,
            protocol=protocol,
            dry_run=out,
        )
    )
    if dry_run:
        show("Next: look through those files, then repeat this without --dry-run and --out")
