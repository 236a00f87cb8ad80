"""A study's settings, checked before anything runs."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import yaml
from accelerate.tracking import get_available_trackers
from pydantic import Field, field_validator, model_validator

from ..data.corpus import CorpusSpec
from ..data.tokenizer import SMALLEST_VOCABULARY
from ..inference.loading import Dtype
from ..migrate import hashed_configs
from ..model.routers import router_class
from ..model.settings import SETTING_NAMES, STUDY_BUDGETS, EditorSettings, check_budget
from ..schema import Amount, Count, Section, require_choices
from ..storage import FORMAT, sha256_json
from ..suite.splits import REGIMES, SuiteSpec
from ..tasks.task import DataUse
from ..tasks.user import TaskSpec
from ..training.recipe import Recipe
from ..training.states import DEFAULT_CAP_GB

CONTROLLER_RECIPE = Recipe(steps=1000, batch_size=64, learning_rate=3e-3, weight_decay=0.1)
# These change no result, so they may differ when a run resumes, and the lock ignores them.
_OPERATIONAL = ("format", "trackers", "states_cap_gb", "checkpoint_seconds")

Rate = Annotated[float, Field(gt=0)]
Size = Annotated[int, Field(ge=1, le=2**17)]


class BackboneSpec(Section):
    """A pretrained model's name, or the shape of a Llama to train."""

    pretrained: str | None = None
    # Once it is frozen. By default float32 on a CPU, and elsewhere the checkpoint's own.
    dtype: Dtype | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    vocab_size: int = Field(600, ge=SMALLEST_VOCABULARY, le=1_000_000)
    width: Size = 96
    layers: int = Field(3, ge=1, le=1000)
    heads: Size = 4
    key_value_heads: Size = 4
    feed_forward: Size = 192
    context: Count = 256
    init_std: float = Field(0.02, gt=0)

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads) or self.heads % self.key_value_heads:
            raise ValueError("width must be a multiple of 2 x heads, and heads of key_value_heads")
        return self


class LoraSpec(Section):
    """`lora` trains on the adapters' stream, unless `steps` or `batch_size` is set."""

    learning_rate: Rate = 2e-3
    optimiser: Literal["muon", "adamw"] = "adamw"  # at low ranks it learns faster than Muon
    steps: Count | None = None
    batch_size: Count | None = None


class TunedLoraSpec(Section):
    """`lora-tuned` trains at the best of these rates, until validation stops improving."""

    rank: int = Field(8, ge=1, le=1024)
    learning_rates: tuple[Rate, ...] = Field((3e-4, 1e-3, 3e-3), min_length=1)
    batch_size: int = Field(16, ge=1, le=1_000_000)
    max_epochs: int = Field(20, ge=1, le=1000)
    max_core_hours: float | None = Field(None, gt=0)  # with the search; the rate decays in time
    patience: Count = 2  # checks without a record; more, if they span under 50 steps
    max_seeds: Count | None = None  # the first so many of the study's, since each costs hours
    micro_tokens: Count = 1024  # per forward pass; a GPU is quicker with a whole batch
    # So many steps on the marks' drills come first, on top of its hours.
    drill_steps: int = Field(0, ge=0, le=10_000_000)
    buries: bool = False  # every second row in prose, as the marks' are


class EvaluationSpec(Section):
    regimes: tuple[str, ...] = Field(REGIMES, min_length=1)
    items: Count = 2_000  # of each regime
    budgets: tuple[int, ...] = Field(STUDY_BUDGETS, min_length=1)
    # Routers that are scored at every budget, and routers that are scored at the largest.
    schedules: tuple[str, ...] = Field(("uniform", "random", "fixed"), min_length=1)
    adaptive: tuple[str, ...] = ("entropy", "norm", "value", "value-stop")
    max_new_tokens: Count = 4
    selection_items: Amount = 1_000  # of `calibration`, on which comparisons are chosen
    text_windows: Count = 200
    oracle1_items: Amount = 0
    oracle2_items: Amount = 0
    latency_items: Amount = 0  # for each seed

    @model_validator(mode="after")
    def _known(self) -> Self:
        require_choices("regime", self.regimes, REGIMES)
        for budget in self.budgets:
            check_budget(budget)
        for router in (*self.schedules, *self.adaptive):
            router_class(router)
        return self


class Caps(Section):
    """Node-hours: for each model of stage A, and for stages B to D together."""

    stage_a: float | None = Field(None, gt=0)
    stages_b_to_d: float | None = Field(None, gt=0)


class StudyConfig(Section):
    format: int = FORMAT
    name: str = Field("study", pattern=r"^\w[\w.-]{0,63}$")
    seeds: tuple[Annotated[int, Field(ge=0, lt=2**31)], ...] = Field((1,), min_length=1)
    systems: tuple[str, ...] = ("frozen", "prisme")
    task: TaskSpec | None = None  # a user's data, in place of the suite
    suite: SuiteSpec = SuiteSpec()
    corpus: CorpusSpec | None = None
    data: DataUse = DataUse()
    backbone: BackboneSpec = BackboneSpec()
    editor: dict[str, Any] = Field({}, validate_default=True)
    init_from: str | None = None  # an adapter, from whose weights `prisme` starts
    backbone_training: Recipe = Recipe()
    adapter_training: Recipe = Recipe()
    controller_training: Recipe = CONTROLLER_RECIPE
    lora: LoraSpec = LoraSpec()
    lora_tuned: TunedLoraSpec = TunedLoraSpec()
    evaluation: EvaluationSpec = EvaluationSpec()
    caps: Caps = Caps()
    precision: Literal["no", "bf16"] = "no"
    trackers: tuple[str, ...] = ()
    states_cap_gb: float = Field(DEFAULT_CAP_GB, ge=0)

    @field_validator("editor")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """So that a stored config says all that it trains, whatever later defaults become."""
        require_choices("setting", list(given), SETTING_NAMES)
        settings = EditorSettings(**given)
        settings.check()
        router_class(settings.router)
        return settings.editor_settings()

    @field_validator("controller_training", mode="before")
    @classmethod
    def _over_the_controllers_recipe(cls, given: Any) -> Any:
        return CONTROLLER_RECIPE.model_dump() | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.format != FORMAT:
            raise ValueError(f"this config has format {self.format}, but prisme-hf reads {FORMAT}")
        require_choices("system", self.systems, self.systems)
        require_choices("seed", self.seeds, self.seeds)
        installed = [str(tracker) for tracker in get_available_trackers()]
        require_choices("installed tracker", self.trackers, installed)
        if not {"frozen", "prisme"} <= set(self.systems):
            raise ValueError("systems must include frozen and prisme")
        if self.task and not self.backbone.pretrained:
            raise ValueError("task needs backbone.pretrained")
        if self.data.writes_text and not self.backbone.pretrained:
            raise ValueError("data.writes_text needs backbone.pretrained")
        if not self.task and self.editor["editor"] != "sparse":
            raise ValueError("editor.editor must be sparse; dense and recurrent go in systems")
        for recipe in (self.backbone_training, self.adapter_training):
            if recipe.text_rows and self.corpus is None:
                raise ValueError("text_rows needs a corpus")
            if not self.backbone.pretrained and recipe.text_length > self.backbone.context:
                raise ValueError("text_length must not exceed backbone.context")
        return self

    def decisive(self) -> dict[str, Any]:
        """The settings that decide results, by dotted key."""
        return dict(_decisive(self.model_dump(mode="json")))

    def digests(self) -> Iterator[str]:
        """The hash that the lock records; then those that an earlier release may have recorded."""
        for settings in hashed_configs(self.model_dump(mode="json")):
            yield sha256_json(dict(_decisive(settings)))

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


def _decisive(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _decisive(value, f"{prefix}{key}.")
        elif key not in _OPERATIONAL:
            yield prefix + key, value
