"""The seam between a study and its data."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from ..data.examples import Example
from ..data.prompting import Prompting
from ..protocol.seal import Protocol
from ..schema import Amount, Count, Section, require_choices
from ..storage import MANIFEST
from ..suite.splits import TRAINED_FAMILIES
from .metrics import Scorer

VALIDATION_ITEMS = 500  # at most

Part = Literal[
    "backbone",  # stage A
    "training",  # stage B
    "controller",  # stage C; none of it is in the two above
    "calibration",  # stage D
    "validation",  # early stopping; never trained on by what it stops
    "all-training",  # what stages B and C could learn from, for a system that has one stage
]


class DataUse(Section):
    """How much of the task and the corpus each stage gets."""

    families: tuple[str, ...] = Field(TRAINED_FAMILIES, min_length=1)
    tokenizer_items: Amount = 20_000  # beside the corpus; a small vocabulary needs them
    backbone_items: Count = 300_000
    adapter_items: Count = 300_000
    controller_items: Count = 24_000  # withheld from stages A and B
    calibration_items: Count = 4_000
    adapter_windows: Count = 20_000
    controller_windows: Count = 200  # withheld from stage B
    scored_per_window: Count = 16  # of an adapter's corpus window, its last tokens
    # For a user's task. Where stage B has steps to spare it gets the controller's rows too, and the
    # controller learns from half of the calibration rows.
    shares_validation: bool = False
    # The backbone writes ordinary text, on which an editor's gate learns to shut.
    writes_text: bool = False
    # For the suite, under a tokenizer that gives the space before a digit a token of its own. The
    # prompt then ends with that space, so that a router earns nothing by skipping it.
    prompts_space_before_digits: bool = False

    @field_validator("families")
    @classmethod
    def _known(cls, families: tuple[str, ...]) -> tuple[str, ...]:
        return require_choices("family", families, TRAINED_FAMILIES)


class Task(ABC):
    """Examples to learn from, named splits to score, how to prompt, and how to score."""

    folder: Path
    dataset: str  # what a model's card calls the splits
    is_preregistered: bool  # if so, systems must match in size, and the report gives verdicts
    scorer: Scorer

    def is_built(self) -> bool:
        return (self.folder / MANIFEST).exists()

    @abstractmethod
    def build(self) -> None:
        """Write what the run keeps of the task."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the built task's data."""

    @abstractmethod
    def parts(self) -> dict[Part, list[Example]]: ...

    @abstractmethod
    def split_names(self, test: bool = False) -> list[str]:
        """The splits on which every system is scored."""

    @abstractmethod
    def split(self, name: str, protocol: Protocol | None = None) -> list[Example]: ...

    @abstractmethod
    def prompting(self, tokenizer: PreTrainedTokenizerBase) -> Prompting: ...

    def reported_splits(self, scored: Collection[str]) -> list[str]:
        """Those of the splits with predictions that a report shows, in order."""
        return [name for name in self.split_names() if name in scored]

    def timed_examples(self) -> list[Example]:
        return self.split(self.split_names()[0])

    def tokenizer_texts(self) -> list[str]:
        """What a tokenizer that is trained from nothing should see of the task."""
        return []

    def guesses(self, split: str) -> dict[str, float]:
        """Per family, the best score of a strategy that does no reasoning."""
        return {}

    def credit(self) -> dict[str, Any] | None:
        """Where the data came from, for a model's card."""
        return None
