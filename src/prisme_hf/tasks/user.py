"""A user's data as a study's task."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator
from transformers import PreTrainedTokenizerBase

from ..data.columns import COMPLETION, Columns, Layout, context_column
from ..data.examples import Example
from ..data.patterns import compile_pattern
from ..data.prompting import ONE_LINE, Prompting, separator_for
from ..errors import PrismeError, unknown
from ..protocol.seal import Protocol
from ..schema import Count, Section
from ..storage import MANIFEST, read_json, sha256_json, write_json
from .labels import extended
from .metrics import Scorer
from .partition import HELD_OUT, partition
from .sources import Source, read_examples, read_records
from .spans import answers_beside_spans
from .task import VALIDATION_ITEMS, DataUse, Part, Task

LATEST_VERSION = 3
# Some chat templates print the date. With today's, a run's tokens would change overnight.
_TRAINING_DATE = "2026-01-15"
_LEARNED_FROM = ("training", "controller", "calibration")


def require_open_to_training(data: Any) -> Any:
    if isinstance(data, str) and data.startswith(("suite:dev", "suite:test")):
        raise PrismeError(f"{data} cannot be trained or calibrated on; pass it as --eval-data")
    return data


class TaskSpec(Section):
    """Where a user's examples are, and how to read and score them."""

    data: str
    # Splits to score, by name. With none, a tenth of `data` is held out.
    eval_data: dict[Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")], str] = Field(
        default_factory=dict
    )
    max_examples: Count | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_template: str | None = None
    all_turns: bool = False  # train on every assistant turn, and not only on the last
    answer_pattern: str | None = None
    max_new_tokens: Count | None = None
    chat: bool | None = None
    separator: str | None = None  # after a plain prompt; by default one, unless it ends in a cue
    encoding: str | None = None
    open_answers: bool = False  # answers are held neither to a set of labels nor to spans
    # Of the rules that read and split rows. A new run is given `LATEST_VERSION`, and a stored one
    # keeps its own, and so its parts. Under 1, Windows-1252 needed no flag, a rare label could miss
    # training, and there were no spans, aliases or passages but those of `context`. Under 2,
    # the questions about one passage could be in several parts.
    version: Literal[1, 2, 3] = 1
    # Of an adapter that is trained further: its columns, and the answers that it already knows.
    earlier_columns: Layout | None = None
    earlier_labels: tuple[str, ...] = ()

    @field_validator("data")
    @classmethod
    def _open_to_training(cls, data: str) -> str:
        return require_open_to_training(data)

    @field_validator("eval_data")
    @classmethod
    def _named_apart(cls, splits: dict[str, str]) -> dict[str, str]:
        if taken := splits.keys() & _LEARNED_FROM:
            raise ValueError(f"a split cannot be named {min(taken)}, as part of the data is")
        return splits

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern:
            compile_pattern(pattern)
        return pattern


@dataclass
class UserTask(Task):
    """The run keeps the data's hash, and not the data. `sources` stand in for the spec's names."""

    folder: Path
    spec: TaskSpec
    use: DataUse
    scorer: Scorer = field(default_factory=Scorer)
    sources: tuple[Source, Mapping[str, Source]] | None = None

    dataset = "held-out data"
    is_preregistered = False

    @property
    def examples(self) -> dict[str, list[Example]]:
        """Every part and split in full, read when first wanted."""
        return self._contents[0]

    @cached_property
    def _contents(self) -> tuple[dict[str, list[Example]], Layout]:
        """The examples, and the columns from which those for training came."""
        spec = self.spec
        data, eval_data = self.sources or (spec.data, spec.eval_data)
        named = (spec.prompt_column, spec.answer_column, spec.prompt_template)
        columns = Columns(*named, encoding=spec.encoding, trained=spec.earlier_columns)
        if spec.version == 1:
            encoding = spec.encoding or "cp1252"
            columns = replace(columns, encoding=encoding, reads_passages=False, reads_aliases=False)
        splits = {
            name: read_examples(source, columns, "evaluation") for name, source in eval_data.items()
        }
        records = read_records(data, columns, "training")
        examples = columns.to_examples(records)[: spec.max_examples]
        layout = columns.commonest_layout(records)
        has_labels = spec.version > 1 and bool(
            extended(spec.earlier_labels, examples, layout.answer)
        )
        parts = partition(
            examples,
            splits,
            has_labels,
            exact_copies_only=spec.version == 1,
            joins_passages=spec.version > 2,
        )
        # After the partition, so that the turns of one conversation stay in one part.
        for name in _LEARNED_FROM if self.spec.all_turns else ():
            parts[name] = [turn for example in parts[name] for turn in example.each_answer()]
        return parts, layout

    @property
    def shares_validation(self) -> bool:
        has_spare_steps = self.use.adapter_items > len(self.examples["training"])
        return self.use.shares_validation and has_spare_steps

    def build(self) -> None:
        sizes = {name: len(examples) for name, examples in self.examples.items()}
        write_json(self.folder / MANIFEST, {"sha256": self._present_digest, "examples": sizes})

    def digest(self) -> str:
        return read_json(self.folder / MANIFEST)["sha256"]

    def has_changed(self) -> bool:
        return self.is_built() and self.digest() != self._present_digest

    def parts(self) -> dict[Part, list[Example]]:
        examples = self._unchanged_examples()
        training = examples["training"]
        controller = examples["controller"]
        calibration = examples["calibration"][: self.use.calibration_items]
        if self.shares_validation:
            training = training + controller
            controller = calibration[: max(1, len(calibration) // 2)]
        return {
            "training": training[: self.use.adapter_items],
            "controller": controller[: self.use.controller_items],
            "calibration": calibration,
            "validation": examples["calibration"][:VALIDATION_ITEMS],
            "all-training": examples["training"] + examples["controller"],
        }

    def split_names(self, test: bool = False) -> list[str]:
        if test:
            raise PrismeError("only the suite has sealed test splits")
        return list(self.spec.eval_data) or [HELD_OUT]

    def split(self, name: str, protocol: Protocol | None = None) -> list[Example]:
        if name not in self.split_names():
            raise unknown("split", name, self.split_names())
        return self._unchanged_examples()[name]

    def prompting(self, tokenizer: PreTrainedTokenizerBase) -> Prompting:
        prompting = Prompting.for_tokenizer(tokenizer, self.spec.chat)
        everything = [example for part in self.examples.values() for example in part]
        training = self.examples["training"] + self.examples["controller"]
        layout = self._contents[1]
        separator = "" if prompting.chat else self._separator(training, layout)
        prompting = replace(prompting, separator=separator, date=_TRAINING_DATE)
        # With a pattern, an answer is more than the part of it that is scored.
        is_open = self.spec.answer_pattern or self.spec.open_answers
        answered = [] if is_open else list(map(prompting.separated, self._rows_that_show_labels()))
        labels = extended(self.spec.earlier_labels, answered, layout.answer)
        # The labels of an adapter that is trained further need not be among these rows.
        every_answer = everything + [Example("", "?", label, "the labels") for label in labels]
        longest = int(prompting.encode(tokenizer, every_answer).answer_lengths.max())
        one_line = not any("\n" in example.answer.strip() for example in every_answer)
        context = context_column(training[0].fields, layout)
        others = None if labels or self.spec.version == 1 else answers_beside_spans(answered)
        prompting = replace(
            prompting,
            spans=others is not None,
            other_answers=others or (),
            prompt_template=self.spec.prompt_template,
            prompt_column=None if self.spec.prompt_template else layout.prompt,
            answer_column=layout.answer,
            context_column=context if self.spec.version > 1 else None,
            labels=labels,
            script=not prompting.chat and all(isinstance(e.prompt, list) for e in everything),
            max_new_tokens=self.spec.max_new_tokens or longest + max(2, longest // 4),
            # The frozen model was never taught to stop, and is not marked down for going on.
            answer_pattern=self.spec.answer_pattern or (ONE_LINE if one_line else None),
        )
        if self.spec.answer_pattern:
            self._require_final_answers(prompting)
        return prompting

    def _rows_that_show_labels(self) -> list[Example]:
        """All of the data, so that no part has a label which the set lacks. Not `eval_data`."""
        parts = self.examples.keys() - self.spec.eval_data.keys()
        names = (
            ("training", "controller") if self.spec.version == 1 else sorted(parts, reverse=True)
        )
        return [example for name in names for example in self.examples[name]]

    def _separator(self, training: list[Example], layout: Layout) -> str:
        if self.spec.separator is not None:
            return self.spec.separator
        texts = [e.prompt for e in training if e.prompt and isinstance(e.prompt, str)]
        return "" if layout.answer == COMPLETION else separator_for(texts)

    def _require_final_answers(self, prompting: Prompting) -> None:
        for example in (e for name in self.split_names() for e in self.examples[name]):
            if prompting.final_answer(example.answer) is None and len(example.answer.split()) > 1:
                raise PrismeError(
                    f"{example.where}: the answer pattern {prompting.answer_pattern!r} "
                    "finds nothing"
                )

    def _unchanged_examples(self) -> dict[str, list[Example]]:
        if self.has_changed():
            raise PrismeError(
                f"{self.spec.data} has changed since this run began; use a new folder"
            )
        return self.examples

    @cached_property
    def _present_digest(self) -> str:
        """A scored example counts with its id, by which predictions are paired."""
        content = {
            name: [
                [e.prompt, e.answer, *e.extras().values()] if name in _LEARNED_FROM else e.as_item()
                for e in part
            ]
            for name, part in self.examples.items()
        }
        return sha256_json(content)
