"""A study's settings: a preset or a YAML file, with overrides, checked before anything runs."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from accelerate.tracking import get_available_trackers
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..data.corpus import CorpusSpec
from ..data.suite.splits import REGIMES, TRAINED_FAMILIES, SuiteSpec
from ..data.tables import read_text
from ..data.tokenizer import SMALLEST_VOCABULARY
from ..errors import PrismeError, unknown
from ..model.routers import router_class
from ..model.settings import SETTING_NAMES, STUDY_BUDGETS, EditorSettings, check_budget
from ..resources import bundled
from ..storage import FORMAT, sha256_json
from ..training.recipe import Recipe
from ..training.stages import CONTROLLER_RECIPE
from ..training.states import DEFAULT_CAP_GB

SYSTEMS = ("frozen", "matched", "prisme", "dense", "recurrent", "lora", "lora-time", "continued")
EDITORS = {"prisme": "sparse", "dense": "dense", "recurrent": "recurrent"}
UNSEEDED = ("frozen", "matched")  # these share the backbone's one seed
MAX_CONFIG_BYTES = 100_000
# These change no result, so they may differ when a run resumes, and the lock ignores them.
_OPERATIONAL = ("format", "trackers", "states_cap_gb", "checkpoint_seconds")

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[int, Field(ge=0)]


def _choices(what: str, chosen: tuple[Any, ...], valid: Sequence[Any]) -> tuple[Any, ...]:
    for name in chosen:
        if name not in valid:
            raise unknown(what, name, valid)
        if chosen.count(name) > 1:
            raise PrismeError(f"{what} {name!r} is listed twice")
    return chosen


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class BackboneSpec(Section):
    """A pretrained model's name, or the shape of a Llama to train."""

    pretrained: str | None = None
    seed: Amount = 0
    vocab_size: int = Field(600, ge=SMALLEST_VOCABULARY, le=1_000_000)
    width: Count = 96
    layers: Count = 3
    heads: Count = 4
    key_value_heads: Count = 4
    feed_forward: Count = 192
    context: Count = 256
    init_std: float = Field(0.02, gt=0)

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.width % (2 * self.heads) or self.heads % self.key_value_heads:
            raise ValueError("width must be a multiple of 2 x heads, and heads of key_value_heads")
        return self


class DataUse(Section):
    """How much of the suite and the corpus each stage gets."""

    families: tuple[str, ...] = Field(TRAINED_FAMILIES, min_length=1)
    tokenizer_items: Amount = 20_000  # beside the corpus; a small vocabulary needs them
    backbone_items: Count = 300_000
    adapter_items: Count = 300_000
    controller_items: Count = 24_000  # withheld from stages A and B
    calibration_items: Count = 4_000
    adapter_windows: Count = 20_000
    controller_windows: Count = 200  # withheld from stage B
    scored_per_window: Count = 16  # of an adapter's corpus window, its last tokens

    @field_validator("families")
    @classmethod
    def _known(cls, families: tuple[str, ...]) -> tuple[str, ...]:
        return _choices("family", families, TRAINED_FAMILIES)


class LoraSpec(Section):
    """LoRA trains on the adapters' stream, unless `steps` or `batch_size` is set."""

    learning_rate: float = Field(2e-3, gt=0)
    optimiser: Literal["muon", "adamw"] = "adamw"  # at low ranks it learns faster than Muon
    steps: Count | None = None
    batch_size: Count | None = None


class EvaluationSpec(Section):
    regimes: tuple[str, ...] = Field(REGIMES, min_length=1)
    items: Count = 2_000  # of each regime
    budgets: tuple[int, ...] = Field(STUDY_BUDGETS, min_length=1)
    schedules: tuple[str, ...] = Field(
        ("uniform", "random", "fixed"), min_length=1
    )  # at each budget
    adaptive: tuple[str, ...] = ("entropy", "norm", "value", "value-stop")  # at the largest
    max_new_tokens: Count = 4
    selection_items: Amount = 1_000  # of `calibration`, on which comparisons are chosen
    text_windows: Count = 200
    oracle1_items: Amount = 0
    oracle2_items: Amount = 0
    latency_items: Amount = 0

    @model_validator(mode="after")
    def _known(self) -> Self:
        _choices("regime", self.regimes, REGIMES)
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
    suite: SuiteSpec = SuiteSpec()
    corpus: CorpusSpec | None = None
    data: DataUse = DataUse()
    backbone: BackboneSpec = BackboneSpec()
    editor: dict[str, Any] = Field(default_factory=dict)
    backbone_training: Recipe = Recipe()
    adapter_training: Recipe = Recipe()
    controller_training: Recipe = CONTROLLER_RECIPE
    lora: LoraSpec = LoraSpec()
    evaluation: EvaluationSpec = EvaluationSpec()
    caps: Caps = Caps()
    precision: Literal["no", "bf16"] = "no"
    trackers: tuple[str, ...] = ()
    states_cap_gb: float = Field(DEFAULT_CAP_GB, ge=0)

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.format != FORMAT:
            raise ValueError(f"this config has format {self.format}, but prisme-hf reads {FORMAT}")
        _choices("system", self.systems, SYSTEMS)
        _choices("seed", self.seeds, self.seeds)
        _choices("editor setting", tuple(self.editor), [n for n in SETTING_NAMES if n != "editor"])
        self.editor_settings().check()
        router_class(self.editor_settings().router)
        _choices("installed tracker", self.trackers, [str(t) for t in get_available_trackers()])
        if not {"frozen", "prisme"} <= set(self.systems):
            raise ValueError("systems must include frozen and prisme")
        if "lora-time" in self.systems and "lora" not in self.systems:
            raise ValueError("lora-time is paced by lora, so systems must include both")
        if self.backbone.pretrained and "matched" in self.systems:
            raise ValueError("a pretrained backbone has no matched decoder; remove it from systems")
        for recipe in (self.backbone_training, self.adapter_training):
            if recipe.text_rows and self.corpus is None:
                raise ValueError("text_rows needs a corpus")
            if not self.backbone.pretrained and recipe.text_length > self.backbone.context:
                raise ValueError("text_length must not exceed backbone.context")
        return self

    def editor_settings(self) -> EditorSettings:
        return EditorSettings(**self.editor)

    def decisive(self) -> dict[str, Any]:
        """The settings that decide results, by dotted key."""
        pairs = _flatten(self.model_dump(mode="json"))
        return {key: value for key, value in pairs if key.split(".")[-1] not in _OPERATIONAL}

    def digest(self) -> str:
        return sha256_json(self.decisive())

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


def presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(bundled("configs").glob("*.yaml"))}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> StudyConfig:
    """From a preset's name, a YAML file or a run folder, with `KEY=VALUE` overrides."""
    path = Path(source) / "config.yaml" if Path(source).is_dir() else Path(source)
    if str(source) in presets():
        path = presets()[str(source)]
    elif not path.is_file():
        raise unknown("preset or config file", str(source), presets())
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise PrismeError(f"{path} is larger than the limit for a config, {MAX_CONFIG_BYTES} bytes")
    settings = _parse(read_text(path), str(path))
    if not isinstance(settings, dict):
        raise PrismeError(f"{path} must hold settings, as `key: value` lines")
    return _validated(settings, overrides)


def load_suite_spec(overrides: Sequence[str] = ()) -> SuiteSpec:
    """Suite v1, with `KEY=VALUE` overrides."""
    return _validated({}, [f"suite.{text.removeprefix('suite.')}" for text in overrides]).suite


def _validated(settings: dict[str, Any], overrides: Sequence[str]) -> StudyConfig:
    for override in overrides:
        key, is_pair, value = override.partition("=")
        if not is_pair:
            raise PrismeError(f"an override is written KEY=VALUE, not {override!r}")
        *parents, last = key.strip().split(".")
        section = settings
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[last] = _parse(value, key)
    if isinstance(controller := settings.get("controller_training"), dict):
        settings["controller_training"] = CONTROLLER_RECIPE.model_dump() | controller
    try:
        return StudyConfig.model_validate(settings)
    except ValidationError as error:
        raise explain(error) from None


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key, _ in node.value if keys.count(key.value) > 1]:
            raise yaml.MarkedYAMLError(
                None, None, f"{twice[-1].value} is set twice", twice[-1].start_mark
            )
        return super().construct_mapping(node, deep)


def _parse(text: str, where: str) -> Any:
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PrismeError(f"{where}, line {line}: invalid YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise PrismeError(f"{where}: invalid YAML ({error})") from None


def explain(error: ValidationError) -> PrismeError:
    problem = error.errors()[0]
    place = [str(part) for part in problem["loc"]]
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        section: Any = StudyConfig
        for parent in place[:-1]:
            annotation = section.model_fields[parent].annotation
            section = (*get_args(annotation), annotation)[0]  # through `| None`
        return unknown("config key", key, section.model_fields)
    if problem["type"] == "value_error":
        return PrismeError(f"{key + ': ' if key else ''}{problem['ctx']['error']}")
    if problem["type"] == "missing":
        return PrismeError(f"{key} must be set")
    reason = "should be a list, as in [a, b]" if problem["type"] == "tuple_type" else problem["msg"]
    return PrismeError(f"{key}: {reason}; got {problem['input']!r:.80}")


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
