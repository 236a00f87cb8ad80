"""`prisme eval`: any model, adapter or file of predictions, on the suite or a user's data."""

import runpy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from ..data.examples import Columns, Example, read_examples
from ..data.prompting import compile_pattern
from ..data.suite.builder import load_suite
from ..data.suite.splits import SPLIT_NAMES, is_test
from ..errors import PrismeError, unknown
from ..evaluation.generation import predict
from ..evaluation.summary import summarise
from ..evaluation.system import LADDER, Dial, System, load_system
from ..model.routers import router_class
from ..model.settings import check_budget
from ..protocol.seal import Protocol
from ..ranks import on_first_rank
from ..storage import read_json, sha256_file
from .folder import CONFIG, TRAINING, Job, Run
from .inputs import Inputs
from .lock import config_hash, scored_hashes
from .predictions import Predictions, import_predictions, store_predictions
from .score import study_items


@dataclass(frozen=True)
class Evaluation:
    source: str  # a model's folder or Hub name, or a file of predictions
    splits: Sequence[str] = ()
    data: str | None = None  # in place of the suite
    columns: Columns | None = None
    budgets: Sequence[int] = ()
    routers: Sequence[str] = ()
    items: int | None = None
    answer_pattern: str | None = None
    max_new_tokens: int | None = None
    into: Path | None = None  # a run, whose report will then include this system
    name: str | None = None
    seed: int = 1
    protocol: Path | None = None

    def rows(self) -> list[dict[str, Any]]:
        """One row of results for each split and dial."""
        self._check()
        if (
            Path(self.source) / CONFIG
        ).is_file() and not self.into:  # a run stands for its PRISME models
            run = Run.open(Path(self.source))
            folders = [run.model(job) for job in run.jobs if job.system == "prisme"]
            return [row for folder in folders for row in replace(self, source=str(folder)).rows()]
        return [
            {"system": self._job.system, **dial._asdict(), "seed": self._job.seed, "split": split}
            | summarise(group)
            for split, predictions in self._predict()
            for dial, group in predictions.items()
        ]

    def _check(self) -> None:
        for budget in self.budgets:
            check_budget(budget)
        for router in self.routers:
            router_class(router)
        if self.answer_pattern:
            compile_pattern(self.answer_pattern)
        if self.data and (self.splits or self.into or self._is_file):
            raise PrismeError("--eval-data goes with a model, and with neither --split nor --run")
        if self.into and (
            self.items or not self.name or self.name in Run.open(self.into).config.systems
        ):
            raise PrismeError(
                "--run needs a --name that none of its systems has, and takes no --items"
            )
        for split in self._splits:
            if split not in SPLIT_NAMES:
                raise unknown("split", split, SPLIT_NAMES)
            if is_test(split):
                Protocol(self.protocol).require_unsealed(split)
            if self.into and self._run and self._run.predictions(split, self._job).exists():
                raise PrismeError(
                    f"{self.into} already holds {self._job} on {split}; change --name or --seed"
                )

    def _predict(self) -> Iterator[tuple[str, Predictions]]:
        if self.data:
            examples = read_examples(self.data, self.columns)[: self.items]
            yield "eval_data", predict(self._system, examples, self._dials)
            return
        for split in self._splits:
            items = self._items(split)[: self.items]
            if self._is_file:
                predictions = import_predictions(Path(self.source), items)
            else:
                predictions = predict(
                    self._system, list(map(Example.from_item, items)), self._dials, split
                )
            if self.into and (run := self._run):
                on_first_rank(partial(store_predictions, run, self._job, split, items, predictions))
            yield split, predictions

    def _items(self, split: str) -> list[Any]:
        protocol = Protocol(self.protocol)
        if is_test(split):
            scored = (
                {"file": sha256_file(Path(self.source))}
                if self._is_file
                else scored_hashes(self._system)
            )
            relied_on = config_hash(self._run.config) if self._run else None
            protocol = protocol.reading_for(scored, relied_on)
        if self._run:
            return study_items(Inputs(self._run), split, protocol)
        return on_first_rank(lambda: load_suite(split, protocol=protocol).to_list())

    @property
    def _is_file(self) -> bool:
        return Path(self.source).is_file()

    @cached_property
    def _run(self) -> Run | None:
        """A run's own model is scored on that run's suite."""
        return Run.open(self.into) if self.into else Run.holding(Path(self.source))

    @property
    def _splits(self) -> list[str]:
        if self.data or self.splits:
            return list(dict.fromkeys(self.splits))
        regimes = self._run.config.evaluation.regimes if self.into and self._run else ["iid"]
        return [f"dev_{regime}" for regime in regimes]

    @cached_property
    def _job(self) -> Job:
        path = Path(self.source) / TRAINING
        record = read_json(path) if path.exists() and not self.name else {}
        return Job(
            self.name or record.get("system", Path(self.source).stem), record.get("seed", self.seed)
        )

    @cached_property
    def _system(self) -> System:
        system = load_system(self.source)
        chosen: dict[str, Any] = {
            "answer_pattern": self.answer_pattern,
            "max_new_tokens": self.max_new_tokens,
        }
        if not (self.data or (Path(self.source) / TRAINING).exists()):  # never taught to stop
            system = replace(
                system,
                prompting=replace(system.prompting, answer_pattern="first-word", max_new_tokens=4),
            )
        return replace(
            system, prompting=replace(system.prompting, **{k: v for k, v in chosen.items() if v})
        )

    @cached_property
    def _dials(self) -> list[Dial]:
        system = self._system
        if self.budgets or self.routers or not system.thinks:
            default = system.dial()
            routers = self.routers or [default.router if system.thinks else ""]
            pairs = product(routers, self.budgets or [default.budget])
            return list(dict.fromkeys(system.dial(*pair) for pair in pairs))
        return list(dict.fromkeys([*LADDER, system.dial()]))


def load_plugins(paths: Sequence[Path]) -> None:
    """Run Python files that call `register_router`."""
    for path in paths:
        if not path.is_file():
            raise PrismeError(f"no such plugin file: {path}")
        runpy.run_path(str(path))
