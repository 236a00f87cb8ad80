"""`prisme protocol`: the lock on test data."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from .shared import Overrides, ProtocolFolder, show

Study = Annotated[
    str | None,
    Argument(
        metavar="[CONFIG]", help="A preset, a YAML file or a run folder; by default, the presets."
    ),
]

app = Typer(help="Freeze the study's protocol, unseal its test data, or record a deviation.")


@app.command()
def status(protocol: ProtocolFolder = None) -> None:
    """Show the state, the hashes and the deviations."""
    from ..protocol.seal import Protocol
    from ..terminal import printable

    show(*map(printable, Protocol(protocol).describe()))


@app.command()
def freeze(
    config: Study = None, overrides: Overrides = None, protocol: ProtocolFolder = None
) -> None:
    """Hash the pre-registration, the config, the rule for comparators and the test data."""
    from ..protocol.seal import Protocol
    from ..runs.lock import run_folder, study_hashes

    seal = Protocol(protocol)
    seal.freeze(study_hashes(seal, config, overrides or ()), run_folder(config))
    status(protocol)
    command = ["prisme", "protocol", "unseal", "--protocol", str(seal.folder)]
    show(f"Next, once all is trained: {shlex.join(command)}")


@app.command()
def unseal(
    run: Annotated[Path | None, Argument(help="By default, the run that was frozen.")] = None,
    protocol: ProtocolFolder = None,
) -> None:
    """Hash the run's trained systems, and open the test data. This cannot be undone."""
    from ..protocol.seal import Protocol
    from ..runs.folder import Run
    from ..runs.lock import system_hashes

    seal = Protocol(protocol)
    folder = run or seal.run
    seal.unseal(system_hashes(Run.open(folder)) if folder else {})
    status(protocol)
    command = ["prisme", "run", str(folder or "RUN"), "--test", "--protocol", str(seal.folder)]
    show(f"Next: {shlex.join(command)}")


@app.command()
def deviate(
    reason: Annotated[str, Option(help="Why the frozen protocol was left.")],
    config: Study = None,
    overrides: Overrides = None,
    protocol: ProtocolFolder = None,
) -> None:
    """Record a change made after freezing, and accept the hashes of CONFIG as they now are."""
    from ..protocol.seal import Protocol
    from ..runs.lock import study_hashes

    seal = Protocol(protocol)
    changed = seal.deviate(reason, study_hashes(seal, config, overrides or ()) if config else {})
    show(f"Recorded. Changed: {', '.join(changed) or 'no hashed input'}")
