"""Arguments and printing. Commands import what they need when they run, so `--help` is instant."""

import gc
import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from ..allocator import keep_freed_memory
from ..errors import InterruptedRunError, PrismeError
from . import adapters, models, protocol, scoring, study

_SOFTWARE_ERROR = 70  # the exit status, as in sysexits.h
_SETTINGS = {"add_completion": False, "rich_markup_mode": None, "pretty_exceptions_enable": False}
app = typer.Typer(help="A dial for thinking on any frozen language model.", **_SETTINGS)  # type: ignore[arg-type]
for command in (
    study.run,
    adapters.fit,
    adapters.calibrate,
    models.generate,
    scoring.predict,
    models.serve,
    models.trace,
    models.export,
    study.suite,
    study.corpus,
    scoring.eval,
    study.report,
    study.bench,
    adapters.publish,
):
    app.command()(command)
app.add_typer(protocol.app, name="protocol")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"prisme-hf {version('prisme-hf')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show it.")
    ] = False,
) -> None: ...


def main() -> None:
    """Bad input ends in one line. Set PRISME_DEBUG=1 for the traceback."""
    # Our own bars say what is going on; the libraries' would bury them.
    for name in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    if loaded := sys.modules.get("transformers.utils.logging"):  # as under `python -m prisme_hf`
        loaded.disable_progress_bar()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler, which measures memory
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII terminal still gets its answer
    keep_freed_memory()
    gc.set_threshold(100_000)  # or a fifth of the start is spent scanning torch's modules
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="prisme", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message(), 2)
    except InterruptedRunError as error:
        _fail(str(error), 130)
    except (ValueError, OSError) as error:
        if os.environ.get("PRISME_DEBUG"):
            raise
        if _is_refusal(error):
            _fail(str(error), 1)
        _fail(
            f"unexpected {type(error).__name__}: {error}. This may be a fault of prisme-hf, "
            "and not of your input; PRISME_DEBUG=1 shows the traceback",
            _SOFTWARE_ERROR,
        )


def _is_refusal(error: Exception) -> bool:
    if isinstance(error, PrismeError | OSError):
        return True
    from ..model.errors import UnsupportedError  # which loads torch

    return isinstance(error, UnsupportedError)


def _fail(message: str, status: int) -> None:
    from ..terminal import printable

    print(f"prisme: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    sys.exit(status)
