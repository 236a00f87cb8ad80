"""Commands for one model: fit, calibrate, generate, predict, serve, trace, eval, publish."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import PrismeError
from .options import JsonFile, Metrics, Plugins, ProtocolFolder, whole_number
from .output import show, store_json

Model = Annotated[
    str, Argument(metavar="DIR", help="A model or an adapter: a folder or a Hub name.")
]
Prompt = Annotated[str, Argument(metavar="PROMPT")]
Budget = Annotated[str | None, Option(metavar="0-8", help="By default, the checkpoint's.")]
Router = Annotated[str | None, Option(help="random, uniform, fixed, entropy, norm or value.")]
MaxNewTokens = Annotated[int | None, Option(min=1, max=100_000, help="The longest answer.")]
AnswerPattern = Annotated[
    str | None, Option(help="Finds the final answer: '####', 'boxed', or a regular expression.")
]
Column = Annotated[str | None, Option(help="Needed only if it has an unusual name.")]
PromptTemplate = Annotated[
    str | None,
    Option(
        help=r"Builds the prompt from columns, as in '{context}\n{question}'.",
        callback=lambda text: text and text.replace(r"\n", "\n"),  # a shell passes two characters
    ),
]
Dtype = Annotated[str | None, Option(help="Of the backbone: float32, bfloat16, int8 or int4.")]
Size = Annotated[int | None, Option(min=1, help="Of the editor; see docs/method.md.")]


def fit(
    model: Annotated[str, Option(help="A causal LM, or a LoRA on one: a name or a folder.")],
    data: Annotated[str, Option(help="A file, a folder, a Hub dataset, or 'suite'.")],
    out: Annotated[Path, Option(help="Gets the adapter.")],
    steps: Annotated[int | None, Option(help="By default 600, or more for many rows.")] = None,
    batch_size: int = 32,
    learning_rate: float = 1e-3,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="The first seed.")] = 1,
    seeds: Annotated[int, Option(help="How many seeds to train.")] = 1,
    eval_data: Annotated[
        list[str] | None,
        Option(help="Held-out rows; by default a tenth of the data. Repeat it for more splits."),
    ] = None,
    max_examples: Annotated[int | None, Option(min=1, help="Use only the first so many.")] = None,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
    answer_pattern: AnswerPattern = None,
    max_new_tokens: MaxNewTokens = None,
    chat: Annotated[
        bool | None, Option(help="By default, if the model has a chat template.")
    ] = None,
    all_turns: Annotated[
        bool, Option("--all-turns", help="Train on every assistant turn, not only the last.")
    ] = False,
    init_from: Annotated[str | None, Option(help="An adapter to train further.")] = None,
    compare: Annotated[
        list[str] | None,
        Option(help="Systems to train beside it: lora-tuned, lora, five-shot, recurrent, ..."),
    ] = None,
    metric: Metrics = None,
    plugin: Plugins = None,
    dtype: Dtype = None,
    lora_learning_rate: Annotated[float, Option(min=1e-9, help="Of 'lora'.")] = 2e-3,
    states_dir: Annotated[Path | None, Option(help="Share stored states between fits.")] = None,
    states_cap_gb: Annotated[float, Option(min=0, help="States past it are recomputed.")] = 20,
    width: Size = None,
    key_window: Size = None,
    context_window: Size = None,
    training_budget: Annotated[
        list[int] | None, Option(help="Repeat it; by default 1 and 2 twice each, 4 and 8.")
    ] = None,
) -> None:
    """Train an adapter on your model and data, and score it on held-out rows."""
    from ..study.fit import fit as train
    from ..systems.registry import load_plugins
    from ..tasks.partition import HELD_OUT

    load_plugins(plugin or ())
    sources = eval_data or []
    names = [HELD_OUT, *(re.sub(r"\W+", "_", Path(source).stem) for source in sources[1:])]
    if len(set(names)) < len(names):
        raise PrismeError(
            "further splits are named after their files, so give those different names"
        )
    editor = {
        "width": width,
        "key_window": key_window,
        "context_window": context_window,
        "training_budgets": training_budget,
    }
    result = train(
        model,
        data,
        out,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        seeds=seeds,
        eval_data=dict(zip(names, sources, strict=False)),
        max_examples=max_examples,
        prompt_column=prompt_column,
        answer_column=answer_column,
        answer_pattern=answer_pattern,
        max_new_tokens=max_new_tokens,
        chat=chat,
        prompt_template=prompt_template,
        all_turns=all_turns,
        init_from=init_from,
        compare=",".join(compare or ()),
        metrics=metric or (),
        dtype=dtype,
        lora_learning_rate=lora_learning_rate,
        states_dir=states_dir,
        states_cap_gb=states_cap_gb,
        **{name: value for name, value in editor.items() if value},
    )
    show(result, f"The adapter is in {out}, and the report in {out / 'report.html'}")
    show(f"Next: prisme predict {shlex.quote(str(out))} --data PROMPTS.jsonl --out ANSWERS.jsonl")


def calibrate(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model or an adapter; it is changed.")],
    data: Annotated[str, Option(help="Examples that the editor was not trained on.")],
    steps: Annotated[int, Option(help="Of the controller's training.")] = 600,
    prompt_column: Column = None,
    answer_column: Column = None,
    prompt_template: PromptTemplate = None,
) -> None:
    """Give an editor from another trainer its controller and thresholds."""
    from ..data.columns import Columns
    from ..tools.calibrate import calibrate as run_stages

    chosen = run_stages(folder, data, Columns(prompt_column, answer_column, prompt_template), steps)
    value = chosen["value"]
    who = "a fixed budget did best: it" if "controller" in chosen else "the controller"
    show(
        f"Saved in {folder}. On the calibration rows, {who} takes "
        f"{value['mean_actions']:.1f} actions a token, for {value['exact_match']:.1%} exact match.",
        f"Next: prisme eval {shlex.quote(str(folder))} --eval-data HELD_OUT.jsonl",
    )


def generate(
    model: Model,
    prompt: Prompt,
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    fast: Annotated[bool, Option("--fast", help="Compile the decoding step first.")] = False,
    dtype: Dtype = None,
    fast_int8: Annotated[bool, Option("--fast-int8", help="--fast, on 8-bit weights.")] = False,
) -> None:
    """Answer a prompt, greedily."""
    from ..scoring.loading import load_system
    from ..terminal import printable, say
    from ..tools.answer import answer

    system = load_system(model, dtype)
    dial = system.dial(router, whole_number(budget))
    if fast or fast_int8:
        system = system.on_fast_path(fast_int8)
    result = answer(system, prompt, dial, max_new_tokens)
    show("\n".join(map(printable, result.text.strip().split("\n"))))
    if system.thinks:
        say(f"router {dial.router}, budget {dial.budget}; actions per token: {result.actions}")
    if result.cut_short:
        say("cut short; raise --max-new-tokens")


def predict(
    model: Model,
    data: Annotated[str, Option(help="Prompts: a file, a folder or a Hub dataset.")],
    out: Annotated[Path, Option(help="A new .jsonl, .csv or .tsv file.")],
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    prompt_column: Column = None,
    prompt_template: PromptTemplate = None,
    dtype: Dtype = None,
) -> None:
    """Answer a file of prompts, or go on where it stopped."""
    from ..tools.predict import predict as answer_all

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
    )
    show(f"{len(rows):,} rows are in {out}, with their answers in the column `prediction`")
    if cut := sum(row["prediction_cut_short"] for row in rows):
        show(f"{cut:,} answers were cut short; raise --max-new-tokens")
    show(f"Next: prisme serve {shlex.quote(model)}")


def serve(
    model: Model,
    host: Annotated[str, Option(help="There is no login, so widen it with care.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    budget: Budget = None,
    router: Router = None,
    dtype: Dtype = None,
) -> None:
    """Serve a model through an OpenAI-compatible endpoint."""
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise PrismeError("serving needs the `serve` extra: pip install 'prisme-hf[serve]'")
    from ..tools.serve import serve as listen

    def announce(url: str) -> None:
        show(f"Serving at {url} as the model {model!r}. Ctrl+C stops it.")

    listen(model, host, port, announce, dtype, whole_number(budget), router)


def trace(
    model: Model,
    prompt: Prompt,
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    html: Annotated[Path | None, Option(help="Write a page with a budget slider.")] = None,
) -> None:
    """Show each generated token's actions."""
    from ..storage import write_text
    from ..tools.trace import trace as follow

    result = follow(
        model,
        prompt,
        budget=whole_number(budget),
        router=router,
        max_new_tokens=max_new_tokens,
    )
    show(result)
    if html:
        write_text(html, result.html())
        show(f"The page is {html}")


def eval(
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
) -> None:
    """Score a model at several budgets."""
    from ..data.columns import Columns
    from ..systems.registry import load_plugins
    from ..tasks.metrics import Scorer
    from ..tools.evaluate import Evaluation
    from .listings import scores_table

    load_plugins(plugin or ())
    rows = Evaluation(
        source,
        splits=split or (),
        data=eval_data,
        columns=Columns(prompt_column, answer_column, prompt_template),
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
    ).rows()
    store_json(json, {"rows": rows})
    show(scores_table(rows))
    if run:
        show(f"The predictions are in {run}. Next: prisme report {shlex.quote(str(run))}")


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
