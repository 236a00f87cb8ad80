"""The token rows that systems are handed, from the task and the corpus."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from ..config.study import StudyConfig
from ..data.corpus import open_part
from ..data.examples import Example
from ..data.generated_negatives import read_ordinary_text, read_requests
from ..data.prompting import Prompting, require_within_context
from ..data.rows import TokenRows
from ..data.variants import Variants
from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..tasks.task import Part, Task
from ..training.recipe import Recipe
from ..training.stream import TrainingRows
from .sizing import decoder_config


@dataclass
class Inputs:
    """Each part is read and tokenised when first wanted."""

    config: StudyConfig
    task: Task
    tokenizer: PreTrainedTokenizerBase
    corpus: Path
    written: Path  # the backbone's own text
    _rows: dict[Part, TokenRows] = field(default_factory=dict)

    @cached_property
    def prompting(self) -> Prompting:
        return self.task.prompting(self.tokenizer)

    @cached_property
    def examples(self) -> dict[Part, list[Example]]:
        return self.task.parts()

    def rows(self, part: Part) -> TokenRows:
        """For training, where some conversations are given an opening."""
        if part not in self._rows:
            examples = self.examples[part]
            rows = (
                self._variants.with_openings(examples) if self._variants else self.encode(examples)
            )
            require_within_context(examples, rows.lengths.tolist(), self._context)
            self._rows[part] = rows
        return self._rows[part]

    def encode(self, examples: list[Example]) -> TokenRows:
        rows = self.prompting.encode(self.tokenizer, examples)
        require_within_context(examples, rows.lengths.tolist(), self._context)
        return rows

    def backbone_rows(self) -> TrainingRows:
        return self._with_depths("backbone", self._windows(self.config.backbone_training))

    def adapter_rows(self) -> TrainingRows:
        use = self.config.data
        text = self._adapter_windows
        used = text and text[: -use.controller_windows][: use.adapter_windows]
        return self._with_depths("training", used)

    def controller_rows(self) -> TrainingRows:
        text = self._adapter_windows
        withheld = text and text[-self.config.data.controller_windows :]
        return TrainingRows(self.rows("controller"), None, withheld)

    def gate_rows(self) -> dict[str, TokenRows | None]:
        """What only an editor's gate learns from: it opens on `reworded`, and shuts on the rest."""
        if not self.config.data.writes_text:
            return {}
        ordinary = read_ordinary_text(self.written, held_out=False)
        if not (variants := self._variants):
            return {"ordinary": ordinary}
        requests = variants.other_requests()
        return {"ordinary": ordinary, "requests": requests, "reworded": variants.reworded()}

    def seen_by_controller(self) -> NDArray[np.bool_]:
        """Which of the calibration rows it learns from."""
        learned = {example.id for example in self.examples["controller"]}
        return np.array([example.id in learned for example in self.examples["calibration"]])

    def held_out_text(self, part: str, protocol: Protocol | None = None) -> TokenRows:
        if not self.config.corpus:
            return read_ordinary_text(self.written, held_out=True)
        ids = open_part(self.corpus, part, protocol)
        windows = TokenRows.windows(ids, self.config.adapter_training.text_length)
        if not len(windows):
            raise PrismeError(f"the corpus is too small: {part}.bin has only {len(ids)} tokens")
        return windows[: self.config.evaluation.text_windows]

    @cached_property
    def _context(self) -> int | None:
        shape = decoder_config(self.config).get_text_config()
        return getattr(shape, "max_position_embeddings", None)

    @cached_property
    def _variants(self) -> Variants | None:
        # The study's new wordings are requests too, and its editor must not be shut out of those.
        has_requests = self.config.task and self.config.data.writes_text
        if not (has_requests and (requests := read_requests(self.written))):
            return None
        task = self.examples["training"]
        return Variants(task, requests, self.prompting, self.tokenizer, self._context)

    def _with_depths(self, part: Part, text: TokenRows | None) -> TrainingRows:
        depths = np.array([example.tags.get("depth", 1) for example in self.examples[part]])
        return TrainingRows(self.rows(part), depths, text)

    @cached_property
    def _adapter_windows(self) -> TokenRows | None:
        use = self.config.data
        text = self._windows(self.config.adapter_training, use.scored_per_window)
        if text is not None and len(text) <= use.controller_windows:
            raise PrismeError(f"data.controller_windows must be less than the corpus's {len(text)}")
        return text and text[np.random.default_rng(0).permutation(len(text))]

    def _windows(self, recipe: Recipe, scored: int | None = None) -> TokenRows | None:
        if not recipe.text_rows:
            return None
        return TokenRows.windows(open_part(self.corpus, "train"), recipe.text_length, scored)
