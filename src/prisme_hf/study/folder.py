"""The run folder: where everything is, and whose it is."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..data.prompting import Prompting
from ..errors import PrismeError
from ..model.settings import FORMAT
from ..scoring.loading import holds_weights, load_tokenizer
from ..storage import exclusive, read_json, write_text
from ..systems.inputs import Inputs
from ..systems.registry import BACKBONE, Job, jobs_of, require_plain_name
from ..tasks.metrics import Scorer
from ..tasks.suite.task import SuiteTask
from ..tasks.task import Task
from ..tasks.user import UserTask

TRAINING = "training.json"  # beside a model: its size, its exposure and its stages' records
SCORES = "scores.json"  # beside a model: its own rows of results, which its card quotes
FIT_STATES = "work/states"  # a fit keeps them out of the adapter's way


@dataclass(frozen=True)
class Run:
    folder: Path
    config: StudyConfig
    task: Task
    states: Path

    @classmethod
    def of(cls, folder: Path, config: StudyConfig, scorer: Scorer | None = None) -> "Run":
        states = folder / (FIT_STATES if (folder / FIT_STATES).exists() else "states")
        return cls(folder, config, _task(folder, config, scorer or Scorer()), states)

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (folder / CONFIG).is_file():
            raise PrismeError(f"{folder} is not a run folder: it has no {CONFIG}")
        return cls.of(folder, load_config(folder / CONFIG))

    @classmethod
    def holding(cls, model: Path) -> "Run | None":
        """The run in which a model's folder lies, if any."""
        parents = model.resolve().parents[:2]
        runs = (cls.open(p) for p in parents if (p / CONFIG).is_file() and (p / "data").is_dir())
        return next(runs, None)

    @classmethod
    def going_on(cls, folder: Path, config: StudyConfig, scorer: Scorer | None = None) -> "Run":
        """A config that began a run with an earlier editor still means that run."""
        stored = load_config(folder) if (folder / CONFIG).is_file() else config
        then = config.model_copy(update={"editor": stored.editor})
        is_that = stored.editor["prisme_format"] != FORMAT and stored.decisive() == then.decisive()
        return cls.of(folder, then if is_that else config, scorer)

    def claim(self) -> None:
        """Start the run in an empty folder, or check that the folder holds this very run."""
        require_ours(self.folder, CONFIG)
        with exclusive(self.folder, wait_seconds=60):
            if not (self.folder / CONFIG).exists():
                write_text(self.folder / CONFIG, self.config.to_yaml())
        before = load_config(self.folder / CONFIG).decisive()
        now = self.config.decisive()
        if changed := sorted(key for key in before | now if before.get(key) != now.get(key)):
            key = "name" if "name" in changed else changed[0]
            raise PrismeError(
                f"{self.folder} holds a run with another config ({key} is {before.get(key)!r} "
                f"there, and {now.get(key)!r} here); undo the change, or choose a new folder"
            )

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
        last = self.corpus / "manifest.json" if self.config.corpus else self.tokenizer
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
    def latency(self) -> Path:
        return self.folder / "latency.json"

    @property
    def backbone(self) -> str:
        """What to load: a pretrained backbone is not copied into the run."""
        return self.config.backbone.pretrained or str(self.model(self.jobs[0]))

    def model(self, job: Job) -> Path:
        """It appears whole, once training is over."""
        if job.spec.is_seeded:
            return self.folder / f"seed-{job.seed}" / job.system
        return self.folder / ("backbone" if job.system == BACKBONE else job.system)

    def is_loadable(self, job: Job) -> bool:
        """Not so if it is untrained, or only its records came from the machine that trained it."""
        return any(path.name not in (TRAINING, SCORES) for path in self.model(job).glob("*"))

    def weights(self, job: Job) -> str:
        """What to load for a trained job, which may have no weights but the backbone's."""
        return str(self.model(job)) if holds_weights(self.model(job)) else self.backbone

    def work(self, job: Job) -> Path:
        return self.folder / "work" / str(job)

    def training(self, job: Job) -> dict[str, Any] | None:
        path = self.model(job) / TRAINING
        return read_json(path) if path.exists() else None

    def predictions(self, split: str, job: Job) -> Path:
        require_plain_name(job.system)
        return self.folder / "predictions" / split / f"{job}.jsonl"

    def language(self, part: str, job: Job) -> Path:
        return self.folder / "predictions" / f"corpus_{part}" / f"{job}.json"

    def unrelated(self, job: Job) -> Path:
        """Its answers to unrelated requests. A fit from before they were asked has none."""
        return self.folder / "predictions" / "unrelated_requests" / f"{job}.json"

    def scores(self, job: Job, test: bool) -> dict[str, Path]:
        """The files that a wholly scored job has, by split or by part of the held-out text."""
        paths = {split: self.predictions(split, job) for split in self.task.split_names(test)}
        part = "test" if test else "val"
        return paths | ({part: self.language(part, job)} if self.has_text else {})


def require_ours(folder: Path, marker: str, but: str = "") -> None:
    """Refuse a folder that holds anything `but` that entry, unless `marker` is in it."""
    names = [path.name for path in folder.iterdir() if path.name != but] if folder.is_dir() else []
    if folder.is_file() or (marker not in names and any(not n.startswith(".") for n in names)):
        raise PrismeError(f"{folder} already holds other files; choose a new or empty folder")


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
