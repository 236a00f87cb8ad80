"""`prisme eval`: any model, adapter or file of predictions, on the suite or a user's data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

from ..data.columns import Columns
from ..data.examples import Example, question_key
from ..data.patterns import compile_pattern
from ..data.prompting import Prompting
from ..data.writing import Cells, require_new, require_room, write_rows
from ..errors import PrismeError, unknown
from ..evaluation.generation import predict
from ..evaluation.prediction import Prediction, Predictions, Score, summarise
from ..inference.loading import Fast, holds_weights, load_system
from ..inference.system import LADDER, Dial, System
from ..methods.registry import SUBJECT, Job
from ..model.routers import router_class
from ..model.settings import check_budget
from ..protocol.seal import Protocol
from ..ranks import on_first_rank
from ..report.breakdowns import in_order
from ..runs.folder import TRAINING, Run, is_run
from ..runs.lock import protocol_for, remember
from ..runs.predictions import import_predictions, store_metrics, store_predictions
from ..runs.report import groups_of
from ..runs.score import read_split_once
from ..storage import read_json_if_any
from ..suite.builder import load_suite
from ..suite.splits import SPLIT_NAMES, is_test
from ..tasks.metrics import Scorer
from ..tasks.sources import read_examples
from ..tasks.spans import answers_beside_spans

_ADDED = ["prediction", "prediction_correct", "prediction_probability", "prediction_loss"]
_ADDED += ["prediction_actions", "prediction_cut_short", "prediction_router", "prediction_budget"]


@dataclass(frozen=True)
class Evaluation:
    source: str  # a model's folder or Hub name, or a file of predictions
    splits: Sequence[str] = ()
    data: str | None = None  # in place of the suite
    columns: Columns = field(default_factory=Columns)
    budgets: Sequence[int] = ()
    routers: Sequence[str] = ()
    items: int | None = None
    answer_pattern: str | None = None
    max_new_tokens: int | None = None
    into: Path | None = None  # a run, whose report will then include this system
    name: str | None = None
    seed: int = 1
    protocol: Path | None = None
    scorer: Scorer = field(default_factory=Scorer)
    dtype: str | None = None
    open_answers: bool = False
    fast: Fast = False
    group_by: str | None = None  # a column, for each of whose values a score has `groups`
    out: Path | None = None  # a new file, for each row with its answer

    def scores(self) -> list[Score]:
        """One score for each split and dial."""
        self._check()
        path = Path(self.source)
        if is_run(path) and not (self.into or holds_weights(path)):
            if self.out:
                raise PrismeError("--out takes one model's answers; name a folder under seed-N/")
            run = Run.open(path)  # a run stands for its PRISME models
            folders = [run.model(job) for job in run.jobs if job.system == SUBJECT]
            return [s for folder in folders for s in replace(self, source=str(folder)).scores()]
        scores = []
        answered: list[Cells] = []
        for split, examples in self._examples_by_split():
            groups = groups_of(examples, self.group_by) if self.group_by else {}
            if self.out:
                require_room([e.record for e in examples if e.record], _ADDED)
            predictions = self._predict(split, examples)
            summary = self._summariser(examples)
            for dial, own in predictions.items():
                place = {"system": self._job.system, **dial._asdict(), "seed": self._job.seed}
                score = place | {"split": split} | summary(own) | self._metrics(own)
                by_group = {
                    name: summary([p for p in own if groups[p.id] == name])
                    for name in sorted(set(groups.values()), key=in_order)
                }
                scores.append(score | ({"groups": by_group} if groups else {}))
            answered += self._answered_rows(examples, predictions) if self.out else []
        if self.out:
            on_first_rank(partial(write_rows, self.out, answered, generated=_ADDED[0]))
        return scores

    def _summariser(self, examples: Sequence[Example]) -> Callable[[Sequence[Prediction]], Score]:
        prompting = Prompting() if self._is_file else self._system.prompting
        has_spans = prompting.spans or (self.data and answers_beside_spans(examples) is not None)
        return partial(
            summarise,
            has_labels=bool(prompting.labels),
            questions={e.id: question_key(e.prompt, e.answer) for e in examples},
            aliases={e.id: e.also_accepted for e in examples} if has_spans else None,
        )

    def _metrics(self, predictions: Sequence[Prediction]) -> Score:
        pairs = [(p.prediction or "", p.answer) for p in predictions if p.answer is not None]
        if not (pairs and self.scorer.metrics):
            return {}
        texts, references = map(list, zip(*pairs, strict=True))
        return {"metrics": self.scorer(texts, references).overall}

    def _answered_rows(self, examples: Sequence[Example], predictions: Predictions) -> list[Cells]:
        """At each dial that was asked for by name, and otherwise at the model's own."""
        is_chosen = self.budgets or self.routers or self._is_file
        rows = []
        for dial in predictions if is_chosen else [self._system.dial()]:
            for example, p in zip(examples, predictions[dial], strict=True):
                actions = p.actions + (p.stop_actions or 0)
                values = (
                    p.prediction,
                    p.correct,
                    p.probability,
                    p.loss,
                    actions,
                    p.cut_short,
                    *dial,
                )
                given = example.record.as_written() if example.record else example.as_item()
                rows.append(given | dict(zip(_ADDED, values, strict=True)))
        return rows

    def _check(self) -> None:
        for budget in self.budgets:
            check_budget(budget)
        for router in self.routers:
            router_class(router)
        if self.out:
            on_first_rank(partial(require_new, self.out))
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
        if self.data and self.data.startswith("suite:test"):
            raise PrismeError("name a test split with --split, so that the protocol records it")
        run = self._run
        known = run.task.split_names() if run and not run.task.is_preregistered else SPLIT_NAMES
        for split in self._splits:
            if split not in known:
                raise unknown("split", split, known)
            if self._is_sealed(split):
                Protocol(self.protocol).require_unsealed(split)
            if self.into and self._run and self._run.predictions(split, self._job).exists():
                raise PrismeError(
                    f"{self.into} already holds {self._job} on {split}; change --name or --seed"
                )

    def _examples_by_split(self) -> Iterator[tuple[str, list[Example]]]:
        if self.data:
            columns = self._system.prompting.columns(self.columns)
            yield "eval_data", read_examples(self.data, columns, "evaluation")[: self.items]
        for split in self._splits:
            yield split, self._examples(split)[: self.items]

    def _predict(self, split: str, examples: list[Example]) -> Predictions:
        if self._is_file:
            predictions = import_predictions(Path(self.source), examples)
        else:
            predictions = predict(self._system, examples, self._dials, split)
        if self.into and (run := self._run):
            place = (run, self._job, split)
            on_first_rank(partial(store_predictions, *place, examples, predictions))
            on_first_rank(partial(store_metrics, *place))
        return predictions

    def _examples(self, split: str) -> list[Example]:
        protocol = Protocol(self.protocol)
        if self._is_sealed(split):
            scored = Path(self.source) if self._is_file else self._system
            run = self._run
            folder = Path(self.source).resolve()
            own = [job for job in run.jobs if run.model(job).resolve() == folder] if run else []
            if run and self.into:
                on_first_rank(partial(remember, run, protocol))
            protocol = protocol_for(protocol, run, scored, str(self._job), own[0] if own else None)
        if self._run:
            return read_split_once(self._run, split, protocol)
        items = on_first_rank(lambda: load_suite(split, protocol=protocol).to_list())
        return [Example.from_item(item) for item in items]

    def _is_sealed(self, split: str) -> bool:
        return split in SPLIT_NAMES and is_test(split)

    @property
    def _is_file(self) -> bool:
        return Path(self.source).is_file()

    @cached_property
    def _run(self) -> Run | None:
        """A run's own model is scored on that run's suite."""
        if self.into:
            return Run.open(self.into, self.scorer)
        run = Run.holding(Path(self.source))
        return run if run and run.task.is_preregistered else None

    @property
    def _splits(self) -> list[str]:
        if self.data or self.splits:
            return list(dict.fromkeys(self.splits))
        names = self._run.task.split_names() if self.into and self._run else ["dev_iid"]
        return [name for name in names if name != "calibration"]

    @cached_property
    def _job(self) -> Job:
        record = {} if self.name else read_json_if_any(Path(self.source) / TRAINING)
        return Job(
            self.name or record.get("system", Path(self.source).stem), record.get("seed", self.seed)
        )

    @cached_property
    def _system(self) -> System:
        system = load_system(self.source, self.dtype, fast=self.fast)
        chosen: dict[str, Any] = {
            "answer_pattern": self.answer_pattern,
            "max_new_tokens": self.max_new_tokens,
        }
        if self._run and not self._run.task.is_preregistered:  # as the run's own systems are
            ours = self._run.inputs.prompting
            chosen = {key: value or getattr(ours, key) for key, value in chosen.items()}
            chosen |= {
                k: getattr(ours, k) for k in ("labels", "spans", "other_answers", "separator")
            }
        elif not (self.data or (Path(self.source) / TRAINING).exists()):  # never taught to stop
            system = replace(
                system,
                prompting=replace(system.prompting, answer_pattern="first-word", max_new_tokens=4),
            )
        prompting = replace(system.prompting, **{k: v for k, v in chosen.items() if v})
        return replace(
            system, prompting=prompting.with_open_answers() if self.open_answers else prompting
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
