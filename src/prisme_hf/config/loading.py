"""A config from a preset, a YAML file or a run folder, with `KEY=VALUE` overrides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..data.text import read_text
from ..errors import PrismeError, unknown
from ..migrate import migrate
from ..resources import bundled
from ..schema import validated
from ..suite.splits import SuiteSpec
from .study import StudyConfig

CONFIG = "config.yaml"  # in a run folder
MAX_CONFIG_BYTES = 100_000


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("configs").glob("*.yaml"))}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> StudyConfig:
    path = Path(source) / CONFIG if Path(source).is_dir() else Path(source)
    if str(source) in presets():
        path = presets()[str(source)]
    elif not path.is_file():
        raise unknown("preset or config file", str(source), presets())
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise PrismeError(f"{path} is larger than the limit for a config, {MAX_CONFIG_BYTES} bytes")
    text = read_text(path)
    with _explaining(path):
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise PrismeError(f"{path} must hold settings, as `key: value` lines")
        settings: Any = OmegaConf.to_container(OmegaConf.create(text))
    # A config that we stored has a format. One that a person wrote gets today's defaults.
    return _overridden(migrate(settings) if "format" in settings else settings, overrides)


def load_suite_spec(overrides: Sequence[str] = ()) -> SuiteSpec:
    """Suite v1, with `KEY=VALUE` overrides."""
    return _overridden({}, [f"suite.{text.removeprefix('suite.')}" for text in overrides]).suite


def _overridden(settings: Any, overrides: Sequence[str]) -> StudyConfig:
    if not overrides:
        return validated(StudyConfig, settings)
    tree = OmegaConf.create(settings)
    for override in overrides:
        key, is_pair, text = override.partition("=")
        if not is_pair:
            raise PrismeError(f"an override is written KEY=VALUE, not {override!r}")
        with _explaining(key):
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
            OmegaConf.update(tree, key.strip(), parsed["value"], merge=False)
    settings = OmegaConf.to_container(tree)
    return validated(StudyConfig, settings)


@contextmanager
def _explaining(where: object) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PrismeError(f"{where}, line {line}: invalid YAML ({error.problem})") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        raise PrismeError(f"{where}: invalid YAML ({error})") from None
