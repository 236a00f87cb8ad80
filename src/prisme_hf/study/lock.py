"""What the protocol's lock covers in a study: its config, its test data, and what gets scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..config.loading import load_config, presets
from ..config.study import StudyConfig
from ..protocol.seal import Protocol
from ..scoring.system import System
from ..storage import sha256_file, sha256_json
from ..tasks.suite.generate import generate_split
from ..tasks.suite.splits import SPLIT_NAMES, SuiteSpec, is_test
from ..terminal import say
from ..training.states import weights_digest
from .folder import Run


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
    for config in configs:
        hashes |= config_hash(config, protocol) if config.suite == spec else {}
    if source and (text := Run.of(Path(source), configs[0]).corpus / "test.bin").exists():
        hashes[text.name] = sha256_file(text)
    elif source and configs[0].corpus:
        say("test.bin is not covered: to hash it too, run `--stage data` and name the run folder")
    return hashes


def protocol_for(
    protocol: Protocol, config: StudyConfig | None, scored: System | Path, name: str
) -> Protocol:
    """The protocol as one system, or one file of predictions, reads test data through it."""
    if isinstance(scored, Path):
        hashes: dict[str, Any] = {"file": sha256_file(scored)}
    else:
        settings = scored.model.config.editor_settings() if scored.thinks else None
        weights = weights_digest(scored.model)
        hashes = {"weights": weights, "thresholds": sha256_json(settings), "settings": settings}
    relied_on = config_hash(config, protocol) if config else None
    return protocol.reading_for({"system": name, **hashes}, relied_on)
