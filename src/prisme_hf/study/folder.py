"""The run folder: where everything is, and whose it is."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import PrismeError
from ..storage import exclusive, read_json, write_text
from .config import UNSEEDED, StudyConfig, load_config

CONFIG = "config.yaml"
TRAINING = "training.json"  # beside a model: its size, its exposure and its stages' records
SCORES = "scores.json"  # beside a model: its own rows of results, which its card quotes
WAIT_SECONDS = 24 * 3600  # for work that jobs running side by side all need


class Job(NamedTuple):
    system: str
    seed: int

    def __str__(self) -> str:
        return self.system if self.system in UNSEEDED else f"{self.system}.seed-{self.seed}"


@dataclass(frozen=True)
class Run:
    folder: Path
    config: StudyConfig

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (folder / CONFIG).is_file():
            raise PrismeError(f"{folder} is not a run folder: it has no {CONFIG}")
        return cls(folder, load_config(folder / CONFIG))

    @classmethod
    def holding(cls, model: Path) -> "Run | None":
        """The run in which a model's folder lies, if any."""
        parents = model.resolve().parents[:2]
        return next(
            (cls.open(p) for p in parents if (p / CONFIG).is_file() and (p / "data").is_dir()), None
        )

    @classmethod
    def claim(cls, folder: Path, config: StudyConfig) -> "Run":
        """Start a run in an empty folder, or take up the same run again."""
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
        if folder.is_file() or (CONFIG not in names and any(not n.startswith(".") for n in names)):
            raise PrismeError(f"{folder} already holds other files; choose a new or empty folder")
        with exclusive(folder, wait_seconds=60):
            if not (folder / CONFIG).exists():
                write_text(folder / CONFIG, config.to_yaml())
        before, now = cls.open(folder).config.decisive(), config.decisive()
        if changed := sorted(key for key in before | now if before.get(key) != now.get(key)):
            key = "name" if "name" in changed else changed[0]
            raise PrismeError(
                f"{folder} holds a run with another config ({key} is {before.get(key)!r} there, "
                f"and {now.get(key)!r} here); undo the change, or choose a new folder"
            )
        return cls(folder, config)

    @property
    def jobs(self) -> list[Job]:
        """In an order that finishes one seed before the next."""
        config = self.config
        ordered = sorted(
            config.systems, key=lambda system: (system != "prisme", system == "lora-time")
        )
        shared = [Job(system, config.backbone.seed) for system in UNSEEDED if system in ordered]
        return shared + [
            Job(s, seed) for seed in config.seeds for s in ordered if s not in UNSEEDED
        ]

    @property
    def suite(self) -> Path:
        return self.folder / "data" / "suite"

    @property
    def corpus(self) -> Path:
        return self.folder / "data" / "corpus"

    @property
    def tokenizer(self) -> Path:
        return (self.corpus if self.config.corpus else self.folder / "data") / "tokenizer"

    @property
    def states(self) -> Path:
        return self.folder / "states"

    @property
    def latency(self) -> Path:
        return self.folder / "latency.json"

    def model(self, job: Job) -> Path:
        """It appears whole, once training is over."""
        if job.system in UNSEEDED:
            return self.folder / ("backbone" if job.system == "frozen" else job.system)
        return self.folder / f"seed-{job.seed}" / job.system

    def weights(self, job: Job) -> str:
        """What to load: a pretrained backbone is not copied into the run."""
        pretrained = self.config.backbone.pretrained
        return pretrained if pretrained and job.system == "frozen" else str(self.model(job))

    def work(self, job: Job) -> Path:
        return self.folder / "work" / str(job)

    def training(self, job: Job) -> dict[str, Any] | None:
        path = self.model(job) / TRAINING
        return read_json(path) if path.exists() else None

    def predictions(self, split: str, job: Job) -> Path:
        if not re.fullmatch(r"\w[\w+.-]{0,63}", job.system, re.ASCII) or job.system == "items":
            raise PrismeError(
                f"a system's name is up to 64 letters, digits and _+.-, not {job.system!r}"
            )
        return self.folder / "predictions" / split / f"{job}.jsonl"

    def language(self, part: str, job: Job) -> Path:
        return self.folder / "predictions" / f"corpus_{part}" / f"{job}.json"
