"""The editor's settings, shared by the model's config and the adapter's."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from .errors import UnsupportedError

SLOTS = 16
MAX_BUDGET = 8
STUDY_BUDGETS = (1, 2, 4, 8)  # the pre-registered ones
EDITOR_KINDS = ("sparse", "dense", "recurrent")
FORMAT = 4
FIRST_WITH_MARKS = 3  # editors of earlier formats load and train further, but cannot be made
MAX_WINDOW = 2**20
_FORMAT_3_WINDOW = 256

# The largest value of each size; the smallest is 1.
_LIMITS = {
    "width": 8192,
    "heads": 64,
    "head_size": 256,
    "controller_size": 4096,
    "taps": 16,
    "code_size": 1024,
    "mark_size": 384,
}
# Settings of formats 1 and 2 only, with their defaults.
RETIRED = {"key_window": 4, "context_window": 6, "ladder_layers": 1, "value_actions": 0}
_SINCE_FORMAT_4 = ("label_edges", "label_head", "span_vocabulary", "looks_back", "keeps_asides")
_SET_BY_THE_EDITOR = ("spelt_tokens", "label_count", *_SINCE_FORMAT_4)
_SINCE_FORMAT_3 = ("mark_size", "window", *_SET_BY_THE_EDITOR)
# These decide the shapes of the weights.
SHAPE_NAMES = {"prisme_format", "editor", *_SET_BY_THE_EDITOR, *_LIMITS, *RETIRED}
SHAPE_NAMES -= {"value_actions"}
_THRESHOLDS = ("entropy_threshold", "norm_threshold", "value_lambda", "value_kappa")


def check_budget(budget: Any) -> int:
    if isinstance(budget, bool) or not isinstance(budget, Integral) or not 0 <= int(budget) <= 8:
        choices = ", ".join(map(str, range(MAX_BUDGET + 1)))
        raise UnsupportedError(f"unknown budget {budget!r}; choose from: {choices}")
    return int(budget)


@dataclass(kw_only=True, repr=False, eq=False)
class EditorSettings:
    # How an action uses the slots. `sparse` reads one and writes one, `dense` reads one and writes
    # all alike, and `recurrent` reads the latest reading and writes none.
    editor: str = "sparse"
    width: int = 0  # of the glance; 0: a third of the backbone's, from 64 to 256
    heads: int = 8
    head_size: int = 16
    mark_size: int = 48
    window: int | None = None  # if given, only the last so many tokens get marks
    taps: int = 4  # evenly spaced layers of the backbone, the last among them
    code_size: int = 128
    spelt_tokens: int = 0  # in the table of spellings, which sets this
    label_count: int = 0  # set by training, where the answers are labels
    label_edges: int = 0  # of their trie; 0 in a stored editor whose probe has none
    label_head: bool = False  # whether the marks score whole labels, and do not point
    span_vocabulary: int = 0  # the tokens that its probe of spans knows; 0 if it has none
    looks_back: bool = False  # whether earlier tokens vote on salience; set by training on prose
    keeps_asides: bool = False  # whether a text with little prose is marked in full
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
    key_window: Any = None  # these four are `RETIRED`
    context_window: Any = None
    ladder_layers: Any = None
    value_actions: Any = None

    def has_marks(self) -> bool:
        return self.prisme_format >= FIRST_WITH_MARKS

    def check(self) -> None:
        if self.prisme_format not in range(1, FORMAT + 1):
            raise UnsupportedError(
                f"this editor has format {self.prisme_format}, but this prisme-hf reads up to "
                f"{FORMAT}; upgrade"
            )
        for name, usual in RETIRED.items():
            if getattr(self, name) is None:
                setattr(self, name, None if self.has_marks() else usual)
            elif self.has_marks():
                raise UnsupportedError(f"the editor has no {name}; leave it out (see CHANGELOG.md)")
        if self.editor not in EDITOR_KINDS:
            choices = ", ".join(EDITOR_KINDS)
            raise UnsupportedError(f"unknown editor {self.editor!r}; choose from: {choices}")
        for name, limit in _LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not (name != "width") <= value <= limit:
                raise UnsupportedError(
                    f"{name} must be a whole number from 1 to {limit}, not {value!r}"
                )
        if self.prisme_format == 3 and self.window is None:
            self.window = _FORMAT_3_WINDOW
        window = self.window
        if window is not None and (type(window) is not int or not 1 <= window <= MAX_WINDOW):
            raise UnsupportedError(
                f"window must be a whole number from 1 to {MAX_WINDOW}, not {window!r}"
            )
        if self.mark_size % 4:
            raise UnsupportedError(f"mark_size must be a multiple of 4, not {self.mark_size}")
        if self.prisme_format > FIRST_WITH_MARKS and self.mark_size < 8:
            raise UnsupportedError("mark_size must be at least 8, so that every link has a channel")
        if type(self.route_seed) is not int or abs(self.route_seed) >= 2**40:
            raise UnsupportedError(f"route_seed must be a whole number, not {self.route_seed!r}")
        for name in _THRESHOLDS:
            if not isinstance(value := getattr(self, name), Real) or not math.isfinite(value):
                raise UnsupportedError(f"{name} must be a finite number, not {value!r}")
        self.budget = check_budget(self.budget)
        budgets = self.training_budgets if isinstance(self.training_budgets, list | tuple) else []
        self.training_budgets = [check_budget(budget) for budget in budgets]
        if min(self.training_budgets, default=0) == 0:
            raise UnsupportedError(
                f"training_budgets must be a list of budgets from 1 to {MAX_BUDGET}"
            )

    def resolve(self, hidden_size: int) -> None:
        """Check the settings, and size the editor for a backbone."""
        self.check()
        self.width = self.width or min(hidden_size, max(64, min(256, hidden_size // 24 * 8)))

    def require_current(self) -> None:
        """Of an editor that has no stored weights to load."""
        if not self.has_marks():
            raise UnsupportedError(
                f"editors of format {self.prisme_format} still load and train further, but a new "
                "one cannot be made; leave prisme_format out (see CHANGELOG.md)"
            )

    def editor_settings(self) -> dict[str, Any]:
        """Those that its format has."""
        absent = RETIRED if self.has_marks() else _SINCE_FORMAT_3
        # Format 3 did not store these, and its configs must keep their hashes.
        unset = [name for name in _SINCE_FORMAT_4 if not getattr(self, name)]
        return {
            name: getattr(self, name) for name in SETTING_NAMES if name not in (*absent, *unset)
        }


SETTING_NAMES = tuple(setting.name for setting in fields(EditorSettings))
