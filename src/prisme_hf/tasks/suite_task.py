"""The suite as a study's task."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data.examples import Example
from ..data.prompting import Prompting
from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..storage import MANIFEST, read_json, sha256_json
from ..suite.folder import read_split, write_suite
from ..suite.splits import REGIMES, SuiteSpec, is_test
from .metrics import Scorer
from .task import VALIDATION_ITEMS, DataUse, Part, Task


@dataclass
class SuiteTask(Task):
    folder: Path
    spec: SuiteSpec
    use: DataUse
    regimes: Sequence[str]
    items: int  # scored, of each regime
    selection_items: int  # scored, of `calibration`
    max_new_tokens: int
    answer_pattern: str | None
    scorer: Scorer = field(default_factory=Scorer)

    dataset = "PRISME suite"
    is_preregistered = True

    def build(self) -> None:
        write_suite(self.folder, self.spec)

    def digest(self) -> str:
        return sha256_json({name: entry["sha256"] for name, entry in self._summaries().items()})

    def parts(self) -> dict[Part, list[Example]]:
        use = self.use
        train = self._read("train")
        if use.controller_items >= len(train):
            raise PrismeError(
                f"data.controller_items must be less than the {len(train)} training items"
            )
        withheld = train[-use.controller_items :]
        rest = train[: -use.controller_items]
        return {
            "backbone": rest[: use.backbone_items],
            "training": rest[: use.adapter_items],
            "controller": withheld,
            "calibration": self._read("calibration")[: use.calibration_items],
            "validation": withheld[:VALIDATION_ITEMS],
            "all-training": rest[: use.adapter_items] + withheld[VALIDATION_ITEMS:],
        }

    def split_names(self, test: bool = False) -> list[str]:
        regimes = [f"{'test' if test else 'dev'}_{regime}" for regime in self.regimes]
        return [*regimes, "calibration"] if self.selection_items else regimes

    def split(self, name: str, protocol: Protocol | None = None) -> list[Example]:
        count = self.selection_items if name == "calibration" else self.items
        return self._read(name, protocol)[:count]

    def prompting(self, tokenizer: PreTrainedTokenizerBase) -> Prompting:
        stops = Prompting.for_tokenizer(tokenizer, chat=False).stop_token_ids
        return Prompting(False, stops, self.max_new_tokens, self.answer_pattern)

    def reported_splits(self, scored: Collection[str]) -> list[str]:
        """Once there are test splits, those alone."""
        tier = "test" if any(map(is_test, scored)) else "dev"
        if splits := [name for regime in REGIMES if (name := f"{tier}_{regime}") in scored]:
            return splits
        raise PrismeError("the run has no predictions on a development or test split")

    def timed_examples(self) -> list[Example]:
        return self._read("dev_iid")

    def tokenizer_texts(self) -> list[str]:
        items = read_split(self.folder, "train")[: self.use.tokenizer_items]
        return [item["prompt"] + item["answer"] for item in items]

    def guesses(self, split: str) -> dict[str, float]:
        scores = self._summaries()[split]["guesses"]
        return {family: max(scores[family].values()) for family in scores if self._keeps(family)}

    def credit(self) -> dict[str, Any]:
        return {"suite_families": list(self.use.families)}

    def _read(self, split: str, protocol: Protocol | None = None) -> list[Example]:
        items = read_split(self.folder, split, protocol)
        examples = [Example.from_item(item) for item in items if self._keeps(item["family"])]
        return [*map(_spaced, examples)] if self.use.prompts_space_before_digits else examples

    def _keeps(self, family: str) -> bool:
        return family in self.use.families or family == "compose"

    def _summaries(self) -> dict[str, Any]:
        return read_json(self.folder / MANIFEST)["splits"]


def _spaced(example: Example) -> Example:
    """Whether an answer is a digit depends on the family alone, so the space gives nothing away."""
    answer = example.answer.lstrip()
    is_digit = answer.isdigit()
    return replace(example, prompt=f"{example.prompt} ", answer=answer) if is_digit else example
