"""Commands that go through a file: predict and eval."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from .checks import require_known, require_model, require_sources
from .models import Budget, Evidence, Fast, FastInt8, Model, Router, fast_path
from .shared import (
    AnswerPattern,
    Column,
    Dtype,
    Encoding,
    GroupBy,
    JsonFile,
    MaxNewTokens,
    Metrics,
    OpenAnswers,
    Plugins,
    PromptTemplate,
    ProtocolFolder,
    show,
    store_json,
    whole_number,
)


def predict(
    context: Context,
    model: Model,
    data: Annotated[str, Option(help="Prompts: a file, a folder or a Hub dataset.")],
    out: Annotated[Path, Option(help="A new .jsonl, .csv or .tsv file.")],
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    prompt_column: Column = None,
    prompt_template: PromptTemplate = None,
    dtype: Dtype = None,
    encoding: Encoding = None,
    open_answers: OpenAnswers = None,
    fast: Fast = False,
    fast_int8: FastInt8 = False,
    evidence: Evidence = False,
) -> None:
    """Answer a file of prompts, or go on where it stopped."""
    require_known(context.params)
    require_model(model)
    require_sources(data)
    from ..api.predict import predict as answer_all

    rows = answer_all(
        model,
        data,
        out,
        budget=whole_number(budget),
        router=router,
        max_new_tokens=max_new_tokens,
        prompt_column=prompt_column,
        prompt_template=prompt_template,
        dtype=dtype,
        encoding=encoding,
        open_answers=bool(open_answers),
        fast=fast_path(fast, fast_int8),
        evidence=evidence,
    )
    show(f"{len(rows):,} rows are in {out}, with their answers in the column `prediction`")
    if cut := sum(row["prediction_cut_short"] for row in rows):
        show(f"{cut:,} answers were cut short; raise --max-new-tokens")
    show(f"Next: prisme serve {shlex.quote(model)}")


def eval(
    context: Context,
    source: Annotated[
        str, Argument(metavar="DIR", help="A model, an adapter, a run, or a file of predictions.")
    ],
    split: Annotated[list[str] | None, Option(help="Of the suite; by default dev_iid.")] = None,
    eval_data: Annotated[
        str | None, Option(help="A file or a Hub dataset, in place of the suite.")
    ] = None,
    budget: Annotated[
        list[str] | None, Option(metavar="0-8", help="Repeat it for several.")
    ] = None,
    router: Annotated[list[str] | None, Option(help="Repeat it for several.")] = None,
    items: Annotated[int | None, Option(min=1, help="Score only the first so many.")] = None,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
    answer_pattern: AnswerPattern = None,
    max_new_tokens: MaxNewTokens = None,
    run: Annotated[Path | None, Option(help="Add the predictions to this run's report.")] = None,
    name: Annotated[str | None, Option(help="The system's name in results.")] = None,
    seed: Annotated[int, Option(min=0, help="The system's seed in results.")] = 1,
    plugin: Plugins = None,
    metric: Metrics = None,
    protocol: ProtocolFolder = None,
    json: JsonFile = None,
    dtype: Dtype = None,
    encoding: Encoding = None,
    open_answers: OpenAnswers = None,
    fast: Fast = False,
    fast_int8: FastInt8 = False,
    group_by: GroupBy = None,
    out: Annotated[
        Path | None, Option(help="A new .jsonl, .csv or .tsv file, for each row and its answer.")
    ] = None,
) -> None:
    """Score a model at several budgets."""
    require_known(context.params)
    require_model(source)
    require_sources(eval_data)
    from ..api.evaluate import Evaluation
    from ..data.columns import Columns
    from ..methods.registry import load_plugins
    from ..report.tables import groups_table, scores_table
    from ..tasks.metrics import Scorer

    load_plugins(plugin or ())
    rows = Evaluation(
        source,
        splits=split or (),
        data=eval_data,
        columns=Columns(prompt_column, answer_column, prompt_template, encoding=encoding),
        budgets=[whole_number(text) for text in budget or ()],
        routers=router or (),
        items=items,
        answer_pattern=answer_pattern,
        max_new_tokens=max_new_tokens,
        into=run,
        name=name,
        seed=seed,
        protocol=protocol,
        scorer=Scorer(metric or ()),
        dtype=dtype,
        open_answers=bool(open_answers),
        fast=fast_path(fast, fast_int8),
        group_by=group_by,
        out=out,
    ).scores()
    store_json(json, {"rows": rows})
    show(scores_table(rows))
    if group_by:
        show(groups_table(rows, group_by))
    if out:
        show(f"Each row's answer is in {out}")
    if run:
        show(f"The predictions are in {run}. Next: prisme report {shlex.quote(str(run))}")
