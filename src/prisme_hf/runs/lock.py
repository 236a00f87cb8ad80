"""What the protocol's lock covers in a study: its config, its test data, and what gets scored."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..config.loading import load_config, presets
from ..config.study import StudyConfig
from ..errors import PrismeError
from ..inference.loading import identify
from ..inference.system import System
from ..methods.registry import Job
from ..protocol.seal import Protocol
from ..report.decisions import COMPARATOR_RULE
from ..storage import read_json, sha256_file, sha256_json, write_json
from ..suite.generate import generate_split
from ..suite.splits import SPLIT_NAMES, SuiteSpec, is_test
from ..training.states import weights_digest
from .folder import SCORES, TRAINING, Run, is_run

logger = logging.getLogger(__name__)

REMEMBERED = "protocol.json"  # in a run that has read test data: under which protocol
_RULE = "comparator rule"
_NO_EFFECT_ON_SCORES = (SCORES, TRAINING, "README.md")


def config_hash(config: StudyConfig, protocol: Protocol) -> dict[str, str]:
    """As the protocol has it, if it has this config under any of its hashes."""
    name = f"config:{config.name}"
    accepted = protocol.accepted().get(name)
    return {name: accepted if accepted and accepted in config.digests() else next(config.digests())}


def study_hashes(
    protocol: Protocol, source: str | None, overrides: Sequence[str] = ()
) -> dict[str, str]:
    """Of a config or a run folder; with neither, of suite v1 and the presets that use it."""
    configs = [load_config(name, overrides) for name in ([source] if source else presets())]
    spec = configs[0].suite if source else SuiteSpec()
    hashes = {
        name: generate_split(spec, name).summary["sha256"] for name in SPLIT_NAMES if is_test(name)
    }
    hashes |= _rule_hash(protocol)
    for config in configs:
        hashes |= config_hash(config, protocol) if config.suite == spec else {}
    if folder := run_folder(source):
        accepted = protocol.accepted()
        hashes |= {k: v for k, v in system_hashes(Run.open(folder)).items() if k in accepted}
    if source and (text := Run.of(Path(source), configs[0]).corpus / "test.bin").exists():
        hashes[text.name] = sha256_file(text)
    elif source and configs[0].corpus:
        logger.warning(
            "test.bin is not covered: to hash it too, run `--stage data` and name the run folder"
        )
    return hashes


def run_folder(source: str | os.PathLike[str] | None) -> Path | None:
    return Path(source) if source and is_run(source) else None


def system_hashes(run: Run, jobs: Sequence[Job] | None = None) -> dict[str, str]:
    """Of each trained system: its weights, thresholds, tokenizer and prompting, as stored."""
    jobs = [job for job in (run.jobs if jobs is None else jobs) if run.is_loadable(job)]
    if not jobs:
        return {}
    pretrained = run.config.backbone.pretrained
    shared = [_files_hash(run.tokenizer), pretrained and identify(pretrained)["sha256"]]
    return {
        f"system:{run.config.name}/{job}": sha256_json([_files_hash(run.model(job)), shared])
        for job in jobs
    }


def protocol_for(
    protocol: Protocol, run: Run | None, scored: System | Path, name: str, job: Job | None
) -> Protocol:
    """The protocol as one system, or one file of predictions, reads test data through it.

    `job` is given for one of the run's own systems, which the lock holds fixed.
    """
    if isinstance(scored, Path):
        hashes: dict[str, Any] = {"file": sha256_file(scored)}
    else:
        settings = scored.model.config.editor_settings() if scored.thinks else None
        weights = weights_digest(scored.model)
        hashes = {"weights": weights, "thresholds": sha256_json(settings), "settings": settings}
        hashes["prompting"] = asdict(scored.prompting)
    relied_on = _rule_hash(protocol) | config_hash(run.config, protocol) if run else None
    systems = system_hashes(run, [job]) if run and job else None
    return protocol.reading_for({"system": name, **hashes}, relied_on, systems)


def remember(run: Run, protocol: Protocol) -> None:
    """Before a run stores test scores. They can all be under one protocol only."""
    protocol_of(run, protocol)
    folder = os.path.relpath(protocol.folder.resolve(), run.folder.resolve())
    write_json(run.folder / REMEMBERED, {"folder": folder, "freeze": _freeze_hash(protocol)})


def protocol_of(run: Run, named: Protocol) -> Protocol:
    """The one under which the run read test data, wherever it now is; if it read none, `named`."""
    if not (run.folder / REMEMBERED).exists():
        return named
    stored = read_json(run.folder / REMEMBERED)
    remembered = Protocol((run.folder.resolve() / stored["folder"]).resolve())
    # Another frozen protocol that is named is a mistake, and a draft only the default.
    protocol = remembered if named.state == "draft" else named
    if _freeze_hash(protocol) != stored["freeze"]:
        raise PrismeError(
            f"{run.folder} read test data under the protocol that was in {remembered.folder}; "
            "name that one's folder with --protocol"
        )
    return protocol


def _freeze_hash(protocol: Protocol) -> str:
    manifest = protocol.read()
    return sha256_json([manifest["frozen_at"], manifest["hashes"]])


def _rule_hash(protocol: Protocol) -> dict[str, str]:
    """A protocol that was frozen without the rule is not held to it."""
    is_covered = protocol.state == "draft" or _RULE in protocol.accepted()
    return {_RULE: sha256_json(COMPARATOR_RULE)} if is_covered else {}


def _files_hash(folder: Path) -> str:
    files = (path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")
    return sha256_json(
        {p.name: sha256_file(p) for p in files if p.name not in _NO_EFFECT_ON_SCORES}
    )
