"""What the protocol's lock covers in a study: its config, its test data, and what gets scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.suite.generate import generate_split
from ..data.suite.splits import SPLIT_NAMES, SuiteSpec, is_test
from ..evaluation.system import System
from ..storage import sha256_file, sha256_json
from ..terminal import say
from ..training.states import weights_digest
from .config import StudyConfig, load_config, presets
from .folder import Run


def config_hash(config: StudyConfig) -> dict[str, str]:
    return {f"config:{config.name}": config.digest()}


def study_hashes(source: str | None, overrides: Sequence[str] = ()) -> dict[str, str]:
    """Of a config or a run folder; with neither, of suite v1 and the presets that use it."""
    configs = [load_config(name, overrides) for name in ([source] if source else presets())]
    spec = configs[0].suite if source else SuiteSpec()
    hashes = {
        name: generate_split(spec, name).summary["sha256"] for name in SPLIT_NAMES if is_test(name)
    }
    for config in configs:
        hashes |= config_hash(config) if config.suite == spec else {}
    if source and (text := Run(Path(source), configs[0]).corpus / "test.bin").exists():
        hashes[text.name] = sha256_file(text)
    elif source and configs[0].corpus:
        say("test.bin is not covered: to hash it too, run `--stage data` and name the run folder")
    return hashes


def scored_hashes(system: System) -> dict[str, Any]:
    """What the access log records of a system that reads test data."""
    settings = system.model.config.editor_settings() if system.thinks else None
    return {
        "weights": weights_digest(system.model),
        "thresholds": sha256_json(settings),
        "settings": settings,
    }
