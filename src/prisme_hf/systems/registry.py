"""Systems by name, and the jobs that a config makes of them."""

import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..config.study import StudyConfig
from ..errors import PrismeError
from ..schema import require_choices
from .spec import SystemSpec

BACKBONE = "frozen"  # every other system starts from it
SUBJECT = "prisme"  # every comparison is about it
SYSTEMS: dict[str, SystemSpec] = {}

Spec = TypeVar("Spec", bound=type[SystemSpec])


class Job(NamedTuple):
    system: str
    seed: int

    @property
    def spec(self) -> SystemSpec:
        return spec_of(self.system)

    def __str__(self) -> str:
        return f"{self.system}.seed-{self.seed}" if self.spec.is_seeded else self.system


def register_system(spec: Spec) -> Spec:
    """A class decorator, which makes a `SystemSpec` available by its `name`."""
    if not (isinstance(spec, type) and issubclass(spec, SystemSpec)):
        raise TypeError(f"a system must be a subclass of prisme_hf.SystemSpec, not {spec!r}")
    require_plain_name(spec.name)
    # A plugin that is loaded again replaces its own systems, but nobody else's.
    if (earlier := SYSTEMS.get(spec.name)) and type(earlier).__module__ != spec.__module__:
        raise PrismeError(f"another system is already named {spec.name!r}")
    SYSTEMS[spec.name] = spec()
    return spec


def spec_of(name: str) -> SystemSpec:
    """A system that is not registered, but has predictions to report, gets the defaults."""
    return SYSTEMS.get(name) or SystemSpec()


def require_plain_name(name: str) -> None:
    """It names files and folders."""
    if not re.fullmatch(r"\w[\w+.-]{0,63}", name, re.ASCII) or name == "items":
        raise PrismeError(f"a system's name is up to 64 letters, digits and _+.-, not {name!r}")


def check_systems(config: StudyConfig) -> None:
    require_choices("system", config.systems, sorted(SYSTEMS))
    for name in config.systems:
        if missing := [other for other in SYSTEMS[name].needs if other not in config.systems]:
            raise PrismeError(f"{name} depends on {missing[0]}, so the systems must include both")
        SYSTEMS[name].check(config)


def jobs_of(config: StudyConfig) -> list[Job]:
    """The backbone first; then in an order that finishes one seed before the next."""
    names = sorted(config.systems, key=lambda n: (n not in (BACKBONE, SUBJECT), spec_of(n).needs))
    shared = [Job(name, config.backbone.seed) for name in names if not spec_of(name).is_seeded]
    seeded = [Job(n, seed) for seed in config.seeds for n in names if spec_of(n).is_seeded]
    return shared + [job for job in seeded if job.seed in job.spec.seeds(config)]


def load_plugins(paths: Sequence[Path]) -> None:
    """Run Python files that call `register_system` or `register_router`."""
    for path in paths:
        if not path.is_file():
            raise PrismeError(f"no such plugin file: {path}")
        runpy.run_path(str(path), run_name=f"plugin:{path.resolve()}")
