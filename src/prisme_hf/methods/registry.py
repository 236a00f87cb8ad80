"""What a study needs to know of a system, the systems by name, and a config's jobs."""

import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from peft import PeftModel
from transformers import PreTrainedModel

from ..config.study import StudyConfig
from ..data.examples import Example
from ..errors import PrismeError
from ..evaluation.operations import training_operations
from ..inference.loading import load_lm, merged
from ..inference.system import NO_DIAL, Dial
from ..schema import require_choices
from ..training.language import LanguageObjective
from ..training.loop import TrainingContext, train
from ..training.recipe import Recipe
from ..training.stream import Stream
from .inputs import Inputs
from .sizing import editor_parameters, planned_parameters, planned_tokens

BACKBONE = "frozen"  # every other system starts from it
SUBJECT = "prisme"  # every comparison is about it

Stages = dict[str, dict[str, Any]]  # each stage's record, by its name


@dataclass(frozen=True)
class Setup:
    """What one seed of a system is handed to train with."""

    config: StudyConfig
    seed: int
    inputs: Inputs
    context: TrainingContext
    until: str  # the last stage to run
    backbone: str  # the frozen backbone's name or folder
    states: Path  # where its stored states are shared
    stages_of: Callable[[str], Stages]  # of a system in `needs`, at this seed

    def load_backbone(self) -> PreTrainedModel:
        """A copy that the system may change."""
        return load_lm(self.backbone, self.config.backbone.dtype)


class Cost(NamedTuple):
    """Of training one seed, as `--dry-run` estimates it."""

    parameters: int = 0  # trained
    steps: int = 0
    tokens: int = 0
    operations: float = 0


class SystemSpec:
    """Subclass it, set `name`, and override what differs.

    By default, the weights that `build` leaves unfrozen are trained on the adapters' stream.
    """

    name = ""
    title = ""  # what a sentence calls it, if not its name
    inference = "one pass"
    stages: tuple[str, ...] = ("B",)  # of `prisme run`
    needs: tuple[str, ...] = ()  # systems that must be trained first
    section = ""  # of the config, if one holds its own settings; it trains anew when they change
    is_size_matched = False  # on the suite, it must add as many parameters as the editor
    is_seeded = True  # if a plugin sets it to False, `prisme report` needs the plugin too
    reads_frozen_states = False  # so that one pass of the backbone scores them all
    has_oracles = False
    decodes_as_backbone = False  # once merged; the backbone's latency may then stand for its own

    def seeds(self, config: StudyConfig) -> Sequence[int]:
        """Those of the study's at which it is trained, if it `is_seeded`."""
        return config.seeds

    def check(self, config: StudyConfig) -> None:
        """Raise `PrismeError` for a config that this system cannot run under."""

    def build(self, setup: Setup) -> Any:
        """The untrained model: a transformers or PEFT model. Torch has just been seeded."""
        return setup.load_backbone()

    def recipe(self, config: StudyConfig) -> Recipe:
        """Its steps, batches and optimiser."""
        return config.adapter_training

    def train(self, model: Any, setup: Setup) -> Stages:
        """Train `model` in place, and return each stage's record."""
        return self.fine_tune(model, setup, self.recipe(setup.config))

    def export(self, model: Any, setup: Setup) -> Any:
        """What is saved. An adapter on the run's own backbone is merged, so that it loads alone."""
        is_merged = isinstance(model, PeftModel) and not setup.config.backbone.pretrained
        return merged(model) if is_merged else model

    def record(self, model: Any, stages: Stages) -> dict[str, Any]:
        """What training cost, and anything else to keep in `training.json`."""
        return {"core_seconds": sum(stage["core_seconds"] for stage in stages.values())}

    def dials(self, config: StudyConfig) -> list[Dial]:
        """The settings at which it is scored."""
        return [NO_DIAL]

    def as_asked(self, examples: Sequence[Example], inputs: Inputs) -> Sequence[Example]:
        """The examples as this system is given them, when it is scored."""
        return examples

    def cost(self, config: StudyConfig) -> Cost:
        """What `--dry-run` estimates."""
        recipe = self.recipe(config)
        tokens = planned_tokens(recipe)
        added = editor_parameters(config, config.backbone.width)
        return Cost(added, recipe.steps, tokens, 4 * planned_parameters(config) * tokens)

    def for_timing(self, config: StudyConfig, backbone: PreTrainedModel) -> Any:
        """An untrained model as slow as this system; None if the backbone is."""

    def fine_tune(self, model: Any, setup: Setup, recipe: Recipe) -> Stages:
        """Stage B by plain next-token loss."""
        lm = model.get_base_model() if isinstance(model, PeftModel) else model
        budgets = setup.config.editor["training_budgets"]  # they shape the shared curriculum
        stream = Stream(setup.inputs.adapter_rows(), recipe, budgets, setup.seed)
        validation = setup.inputs.rows("validation") if recipe.check_every else None
        operations = training_operations(lm, recipe.text_length)
        objective = LanguageObjective(lm, stream, validation, operations)
        return {"B": train(objective, recipe, setup.context.part("B"))}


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
