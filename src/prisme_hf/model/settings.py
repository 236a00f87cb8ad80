"""The editor's settings, shared by the model's config and the adapter's."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

SLOTS = 16
MAX_BUDGET = 8
STUDY_BUDGETS = (1, 2, 4, 8)  # the pre-registered ones
EDITOR_KINDS = ("sparse", "dense", "recurrent")
FORMAT = 2

# The largest value of each size; the smallest is 1.
_LIMITS = {
    "width": 8192,
    "heads": 64,
    "head_size": 256,
    "key_window": 32,
    "context_window": 32,
    "controller_size": 4096,
    "taps": 16,
    "ladder_layers": 8,
    "code_size": 1024,
}
SHAPE_NAMES = ("prisme_format", "editor", *_LIMITS)  # these decide the shapes of the weights
_THRESHOLDS = ("entropy_threshold", "norm_threshold", "value_lambda", "value_kappa")


def check_budget(budget: Any) -> int:
    if isinstance(budget, bool) or not isinstance(budget, Integral) or not 0 <= int(budget) <= 8:
        choices = ", ".join(map(str, range(MAX_BUDGET + 1)))
        raise ValueError(f"unknown budget {budget!r}; choose from: {choices}")
    return int(budget)


@dataclass(kw_only=True, repr=False, eq=False)
class EditorSettings:
    editor: str = "sparse"
    width: int = 0  # 0: about a quarter of the backbone's, from 64 to 256
    heads: int = 8
    head_size: int = 16
    key_window: int = 4  # tokens; should just span one statement
    context_window: int = 6  # tokens; should reach back to the thing asked about
    controller_size: int = 96
    training_budgets: list[int] = field(default_factory=lambda: [4, 8])
    route_seed: int = 0
    # The dial's defaults, and the routers' thresholds. Calibration sets them.
    budget: int = 4
    router: str = "uniform"
    entropy_threshold: float = 0.5
    norm_threshold: float = 0.1
    value_lambda: float = 0.02
    value_kappa: float = 0.0
    prisme_format: int = FORMAT
    # Format 1 ignores the three sizes.
    taps: int = 4  # evenly spaced layers of the backbone, the last among them
    ladder_layers: int = 1
    code_size: int = 128
    value_actions: int = 0  # if not 0, `value` takes this many wherever the gate is open

    def check(self) -> None:
        if self.prisme_format not in range(1, FORMAT + 1):
            raise ValueError(
                f"this editor has format {self.prisme_format}, but this prisme-hf reads up to "
                f"{FORMAT}; upgrade"
            )
        if self.editor not in EDITOR_KINDS:
            choices = ", ".join(EDITOR_KINDS)
            raise ValueError(f"unknown editor {self.editor!r}; choose from: {choices}")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not (name != "width") <= value <= limit:
                raise ValueError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
        if type(self.route_seed) is not int or abs(self.route_seed) >= 2**40:
            raise ValueError(f"route_seed must be a whole number, not {self.route_seed!r}")
        for name in _THRESHOLDS:
            if not isinstance(value := getattr(self, name), Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        self.budget = check_budget(self.budget)
        self.value_actions = check_budget(self.value_actions)
        budgets = self.training_budgets if isinstance(self.training_budgets, list | tuple) else []
        self.training_budgets = [check_budget(budget) for budget in budgets]
        if min(self.training_budgets, default=0) == 0:
            raise ValueError(f"training_budgets must be a list of budgets from 1 to {MAX_BUDGET}")

    def resolve(self, hidden_size: int) -> None:
        """Check the settings, and size the editor for a backbone."""
        self.check()
        usual = (
            hidden_size // 24 * 8 if self.prisme_format == 1 else min(256, hidden_size // 30 * 8)
        )
        self.width = self.width or min(hidden_size, max(64, usual))

    def editor_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_NAMES}


SETTING_NAMES = tuple(setting.name for setting in fields(EditorSettings))
