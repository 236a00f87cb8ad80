"""Commands that work on a study: run, suite, corpus, report and bench."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import PrismeError
from .shared import (
    Config,
    GroupBy,
    JsonFile,
    Metrics,
    Overrides,
    Plugins,
    ProtocolFolder,
    show,
    store_json,
)


def run(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="The run folder; by default runs/NAME.")] = None,
    stage: Annotated[
        list[str] | None, Option(help="Only these: data, A, B, C, D, eval, bench, report.")
    ] = None,
    seed: Annotated[list[int] | None, Option(help="Only these of the config's seeds.")] = None,
    system: Annotated[list[str] | None, Option(help="Only these of the config's systems.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and do nothing.")] = False,
    test: Annotated[bool, Option("--test", help="Score the test splits, once unsealed.")] = False,
    world_size: Annotated[int | None, Option(help="Fail unless so many processes connect.")] = None,
    protocol: ProtocolFolder = None,
    plugin: Plugins = None,
    metric: Metrics = None,
) -> None:
    """Run a whole study, or go on where it stopped."""
    from ..config.loading import load_config
    from ..methods.registry import SUBJECT, Job, load_plugins
    from ..protocol.seal import Protocol
    from ..runs.folder import Run, is_run
    from ..runs.plan import plan
    from ..runs.run import run_study
    from ..tasks.metrics import Scorer

    load_plugins(plugin or ())
    settings = load_config(config, overrides or ())
    folder = out or (Path(config) if is_run(config) else Path("runs") / settings.name)
    if dry_run:
        show(plan(settings))
        return
    result = run_study(
        settings,
        folder,
        Protocol(protocol),
        stages=stage or (),
        seeds=seed or (),
        systems=system or (),
        test=test,
        world_size=world_size,
        scorer=Scorer(metric or ()),
    )
    if result:
        show(*result.summary, f"Report: {folder / 'report.html'}")
        model = Run.of(folder, settings).model(Job(SUBJECT, settings.seeds[0]))
        if result.example_prompt and model.exists():
            show(f"Try: {shlex.join([_program(), 'generate', str(model), result.example_prompt])}")


def _program() -> str:
    """How to call this very installation, whose environment may not be active."""
    beside = Path(sys.executable).with_name("prisme")
    if shutil.which("prisme") == str(beside) or not beside.exists():
        return "prisme"
    return str(beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside)


def suite(
    out: Annotated[Path, Option(help="Gets <split>.jsonl and manifest.json.")],
    overrides: Overrides = None,
    protocol: ProtocolFolder = None,
) -> None:
    """Build the synthetic suite. Test splits get only hashes while sealed."""
    from ..config.loading import load_suite_spec
    from ..protocol.seal import Protocol
    from ..report.rendering import Table
    from ..suite.folder import write_suite

    manifest = write_suite(out, load_suite_spec(overrides or ()), Protocol(protocol))
    rows = [
        [
            name,
            "written" if (out / f"{name}.jsonl").exists() else "sealed",
            entry["sha256"][:12],
            f"{entry['items']:,}",
            f"{entry['dropped_repeats']:,}",
        ]
        for name, entry in manifest["splits"].items()
    ]
    show(
        Table(
            str(out), ["split", "rows", "SHA-256", "items", "repeats dropped"], rows, text_columns=3
        ),
        f"Next: prisme fit --model NAME --data {shlex.quote(str(out / 'train.jsonl'))} --out DIR",
    )


def corpus(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[Path | None, Option(help="The run folder; by default runs/NAME.")] = None,
) -> None:
    """Build a study's corpus and tokenizer into OUT/data/corpus, or go on where it stopped."""
    from ..config.loading import load_config
    from ..data.corpus import MANIFEST
    from ..runs.run import build_data, start_run
    from ..storage import read_json

    settings = load_config(config, overrides or ())
    if settings.corpus is None:
        raise PrismeError(f"{config} has no corpus; name one with corpus.source=NAME_OR_PATH")
    study = start_run(out or Path("runs") / settings.name, settings)
    build_data(study)
    for name, part in read_json(study.corpus / MANIFEST)["parts"].items():
        show(
            f"{study.corpus / name}.bin: {part['documents']:,} documents, {part['tokens']:,} tokens"
        )
    show(f"Next: {shlex.join(['prisme', 'run', str(study.folder)])}")


def report(
    run: Annotated[Path, Argument(help="A run folder.")],
    protocol: ProtocolFolder = None,
    plugin: Plugins = None,
    group_by: GroupBy = None,
) -> None:
    """Rebuild a run's results, verdicts and report from its stored predictions."""
    from ..methods.registry import load_plugins
    from ..protocol.seal import Protocol
    from ..runs.folder import Run
    from ..runs.report import write_report

    load_plugins(plugin or ())
    result = write_report(Run.open(run), Protocol(protocol), group_by)
    show(*result.summary, f"Report: {run / 'report.html'}")


def bench(
    source: Annotated[str, Argument(metavar="CONFIG_OR_DIR", help="A config, a model or a run.")],
    overrides: Overrides = None,
    items: Annotated[int, Option(min=1, max=10_000, help="Prompts to time.")] = 20,
    tokens: Annotated[int, Option(min=1, max=4096, help="Tokens to decode after each.")] = 8,
    prefill_tokens: Annotated[int, Option(min=1, help="The length of the timed prefill.")] = 512,
    repeats: Annotated[int, Option(min=0, help="Of the prefill and batch timings.")] = 5,
    prompt: Annotated[list[str] | None, Option(help="For a model; by default the suite's.")] = None,
    fast: Annotated[bool, Option("--fast/--no-fast", help="Time the fast path too.")] = True,
    json: JsonFile = None,
) -> None:
    """Time decoding for each system, router and budget, against the backbone."""
    from ..api.bench import bench as measure
    from ..report.tables import bench_table

    sizes = {"items": items, "tokens": tokens, "prefill_tokens": prefill_tokens, "repeats": repeats}
    measured = measure(source, overrides or (), fast=fast, prompts=prompt or (), **sizes)
    store_json(json, measured)
    show(bench_table(measured))
