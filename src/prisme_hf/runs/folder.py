"""The run folder: where everything is."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..data.corpus import MANIFEST
from ..data.prompting import Prompting
from ..errors import PrismeError
from ..inference.loading import holds_weights, load_tokenizer
from ..methods.inputs import Inputs
from ..methods.registry import BACKBONE, Job, jobs_of, require_plain_name
from ..storage import read_json_if_any
from ..tasks.metrics import Scorer
from ..tasks.suite_task import SuiteTask
from ..tasks.task import Task
from ..tasks.user import UserTask
from ..training.states import cache_folder

TRAINING = "training.json"  # beside a model: its size, its exposure and its stages' records
SCORES = "scores.json"  # beside a model: its own rows of results, which its card quotes
ADAPTER = "adapter"  # in a fit: the adapter alone, for sharing
EARLIER = "earlier"  # numbered folders of whatever a later call has replaced
BASE = "base"  # the folder of a backbone that `fit` was given, and which exists nowhere else
FIRST_LORA = "first-lora"  # the run of a LoRA that a fit merges into its backbone


@dataclass(frozen=True)
class Run:
    """A study in its folder. `fit` makes one too, whose config has a `task`."""

    folder: Path
    config: StudyConfig
    task: Task
    states_dir: Path | None = None  # if they are shared with other runs

    @classmethod
    def of(cls, folder: Path, config: StudyConfig, scorer: Scorer | None = None) -> "Run":
        return cls(folder, config, _task(folder, config, scorer or Scorer()))

    @classmethod
    def open(cls, folder: Path, scorer: Scorer | None = None) -> "Run":
        if not is_run(folder):
            raise PrismeError(f"{folder} is not a run folder: it has no {CONFIG}")
        return cls.of(folder, load_config(folder / CONFIG), scorer)

    @classmethod
    def holding(cls, model: Path) -> "Run | None":
        """The run in which a model's folder lies, if any."""
        parents = model.resolve().parents[:2]
        return next((cls.open(p) for p in parents if is_run(p) and (p / "data").is_dir()), None)

    @property
    def states(self) -> Path:
        """Those of a user's rows are kept out of the folder, which loads as an adapter."""
        return self.states_dir or (cache_folder() if self.config.task else self.folder / "states")

    @cached_property
    def jobs(self) -> list[Job]:
        return jobs_of(self.config)

    @cached_property
    def inputs(self) -> Inputs:
        if not self.has_data():
            raise PrismeError(
                f"{self.folder} has no data yet; run the same command with `--stage data` first, "
                "on a machine with a network"
            )
        return Inputs(
            self.config, self.task, load_tokenizer(self.tokenizer), self.corpus, self.written
        )

    @property
    def saved_prompting(self) -> Prompting:
        """What a trained model carries, so that no command has to be told again."""
        return replace(self.inputs.prompting, dtype=self.config.backbone.dtype, date=None)

    def has_data(self) -> bool:
        last = self.corpus / MANIFEST if self.config.corpus else self.tokenizer
        return self.task.is_built() and last.exists()

    @property
    def has_text(self) -> bool:
        """Whether there is held-out text on which to measure cross-entropy."""
        return bool(self.config.corpus) or self.config.data.writes_text

    @property
    def corpus(self) -> Path:
        return self.folder / "data" / "corpus"

    @property
    def written(self) -> Path:
        return self.folder / "data" / "written.safetensors"

    @property
    def tokenizer(self) -> Path:
        return (self.corpus if self.config.corpus else self.folder / "data") / "tokenizer"

    @property
    def backbone(self) -> str:
        """What to load: a pretrained backbone is not copied into the run."""
        return self.config.backbone.pretrained or str(self.model(self.jobs[0]))

    def model(self, job: Job) -> Path:
        """It appears whole, once training is over."""
        if job.spec.is_seeded:
            return self.folder / f"seed-{job.seed}" / job.system
        return self.folder / ("backbone" if job.system == BACKBONE else job.system)

    def latency(self, seed: int) -> Path:
        is_first = seed == self.config.seeds[0]
        return self.folder / ("" if is_first else f"seed-{seed}") / "latency.json"

    def is_loadable(self, job: Job) -> bool:
        """Not so if it is untrained, or only its records came from the machine that trained it."""
        return any(path.name not in (TRAINING, SCORES) for path in self.model(job).glob("*"))

    def weights(self, job: Job) -> str:
        """What to load for a trained job, which may have no weights but the backbone's."""
        return str(self.model(job)) if holds_weights(self.model(job)) else self.backbone

    def work(self, job: Job) -> Path:
        return self.folder / "work" / str(job)

    def training(self, job: Job) -> dict[str, Any]:
        """Its training record, which is empty until it is trained."""
        return read_json_if_any(self.model(job) / TRAINING)

    def predictions(self, split: str, job: Job) -> Path:
        require_plain_name(job.system)
        return self.folder / "predictions" / split / f"{job}.jsonl"

    def language(self, part: str, job: Job) -> Path:
        return self.folder / "predictions" / f"corpus_{part}" / f"{job}.json"

    def unrelated(self, job: Job) -> Path:
        """Its answers to unrelated requests."""
        return self.folder / "predictions" / "unrelated_requests" / f"{job}.json"

    def scores(self, job: Job, test: bool) -> dict[str, Path]:
        """The files that a wholly scored job has, by split or by part of the held-out text."""
        paths = {split: self.predictions(split, job) for split in self.task.split_names(test)}
        part = "test" if test else "val"
        return paths | ({part: self.language(part, job)} if self.has_text else {})


def is_run(folder: str | os.PathLike[str]) -> bool:
    return (Path(folder) / CONFIG).is_file()


def _task(folder: Path, config: StudyConfig, scorer: Scorer) -> Task:
    if config.task:
        return UserTask(folder / "data" / "task", config.task, config.data, scorer)
    return SuiteTask(
        folder / "data" / "suite",
        config.suite,
        config.data,
        regimes=config.evaluation.regimes,
        items=config.evaluation.items,
        selection_items=config.evaluation.selection_items,
        max_new_tokens=config.evaluation.max_new_tokens,
        # A pretrained model was never taught to stop after the answer.
        answer_pattern="first-word" if config.backbone.pretrained else None,
        scorer=scorer,
    )
