"""Commands that ask a model: generate, serve, trace and export."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option

from ..errors import PrismeError
from .checks import require_known, require_model
from .shared import Dtype, MaxNewTokens, OpenAnswers, show, whole_number

logger = logging.getLogger(__name__)

Model = Annotated[
    str, Argument(metavar="DIR", help="A model or an adapter: a folder or a Hub name.")
]
Prompt = Annotated[str, Argument(metavar="PROMPT")]
Budget = Annotated[str | None, Option(metavar="0-8", help="By default, the checkpoint's.")]
Router = Annotated[str | None, Option(help="random, uniform, fixed, entropy, norm or value.")]
Fast = Annotated[bool, Option("--fast", help="Generate through ONNX Runtime, on a CPU.")]
Evidence = Annotated[bool, Option("--evidence", help="Add the sentences that an answer rests on.")]
FastInt8 = Annotated[bool, Option("--fast-int8", help="--fast, on 8-bit weights.")]


def fast_path(fast: bool, fast_int8: bool) -> bool | Literal["int8"]:
    return "int8" if fast_int8 else fast


def generate(
    context: Context,
    model: Model,
    prompt: Prompt,
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    dtype: Dtype = None,
    open_answers: OpenAnswers = None,
    fast: Fast = False,
    fast_int8: FastInt8 = False,
    evidence: Evidence = False,
) -> None:
    """Answer a prompt, greedily."""
    require_known(context.params)
    require_model(model)
    from ..api.generate import answer
    from ..inference.loading import load_system
    from ..terminal import printable_lines

    system = load_system(model, dtype, fast=fast_path(fast, fast_int8))
    dial = system.dial(router, whole_number(budget))
    if open_answers:
        system = replace(system, prompting=system.prompting.with_open_answers())
    result = answer(system, prompt, dial, max_new_tokens, evidence)
    show(printable_lines(result.text.strip()))
    if result.evidence:
        show(*result.evidence.lines())
    if system.thinks:
        logger.info(
            f"router {dial.router}, budget {dial.budget}; actions per token: {result.actions}"
        )
    if result.probability is not None:
        logger.info(f"probability {result.probability:.3f}")
    if result.cut_short:
        logger.warning("cut short; raise --max-new-tokens")


def serve(
    context: Context,
    models: Annotated[
        list[str],
        Argument(metavar="DIR...", help="A model, or any number of adapters of one backbone."),
    ],
    host: Annotated[str, Option(help="Any but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="PRISME_API_KEY", help="Clients must send it.")
    ] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Answer anyone, on any host.")] = False,
    budget: Budget = None,
    router: Router = None,
    dtype: Dtype = None,
    open_answers: OpenAnswers = None,
    fast: Fast = False,
    fast_int8: FastInt8 = False,
    max_batch: Annotated[int, Option(min=1, help="Answers that are generated at once.")] = 32,
    max_batch_tokens: Annotated[
        int, Option(min=1, help="No answer starts while the running ones hold so many.")
    ] = 65_536,
    max_queue: Annotated[int, Option(min=1, help="Answers that may wait; more get 429.")] = 256,
    prefix_cache_mb: Annotated[
        int, Option(min=0, help="Memory for the openings of earlier prompts; 0 keeps none.")
    ] = 1024,
    shutdown_seconds: Annotated[
        int, Option(min=0, help="How long requests in flight may take after SIGTERM.")
    ] = 60,
) -> None:
    """Serve models through an OpenAI-compatible API."""
    require_known(context.params)
    for model in models:
        require_model(model)
    if not all(map(find_spec, ("fastapi", "openai", "prometheus_client", "uvicorn"))):
        raise PrismeError("serving needs the `serve` extra: pip install 'prisme-hf[serve]'")
    from ..serving.app import make_app
    from ..serving.listening import listener_on, run, url_of
    from ..serving.models import load_models, warm_up
    from ..serving.scheduler import Capacity

    if api_key and no_api_key:
        raise PrismeError("--no-api-key goes with neither --api-key nor PRISME_API_KEY")
    with listener_on(host, port, may_be_public=bool(api_key or no_api_key)) as listener:
        path = fast_path(fast, fast_int8)
        served = load_models(models, dtype, router, whole_number(budget), path, bool(open_answers))
        warm_up(served)
        capacity = Capacity(max_batch, max_batch_tokens, max_queue, prefix_cache_mb)
        app = make_app(served, capacity, api_key)
        show(f"Serving at {url_of(listener)}: {', '.join(map(repr, served))}. Ctrl+C stops it.")
        run(app, listener, shutdown_seconds)


def trace(
    context: Context,
    model: Model,
    prompt: Prompt,
    budget: Budget = None,
    router: Router = None,
    max_new_tokens: MaxNewTokens = None,
    html: Annotated[Path | None, Option(help="Write a page with a budget slider.")] = None,
) -> None:
    """Show each generated token's actions."""
    require_known(context.params)
    require_model(model)
    from ..api.trace import trace as follow
    from ..storage import write_text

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


def export(
    context: Context,
    model: Model,
    out: Annotated[Path, Option(help="A new folder.")],
    router: Router = None,
    int8: Annotated[bool, Option("--int8", help="Round the backbone to 8 bits.")] = False,
) -> None:
    """Write a model as ONNX, to answer with no PyTorch."""
    require_known(context.params)
    require_model(model)
    from ..api.export import export as write

    write(model, out, router=router, int8=int8)
    show(f"The graphs are in {out}. examples/answer_from_onnx.py shows how to answer from them.")
