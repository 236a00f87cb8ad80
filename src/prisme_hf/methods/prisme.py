"""The systems that have an editor and a controller: stages B to D."""

from dataclasses import asdict
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel

from .. import timetable
from ..config.study import StudyConfig
from ..data.burying import Haystack
from ..data.drills import MOST_DRILLS, write_drills
from ..data.generated_negatives import cost_of_writing
from ..data.stories import are_copied
from ..evaluation.latency import script_controller
from ..evaluation.operations import Operations
from ..inference.loading import load_model, read_lm
from ..inference.system import Dial
from ..migrate import STORED_ADAPTER, require_makeable, stored_thresholds
from ..model import PrismeForCausalLM
from ..model.backbone import context_length
from ..model.conversion import to_adapter
from ..model.editor import MarksEditor
from ..model.settings import SHAPE_NAMES
from ..ranks import in_lockstep, on_first_rank
from ..tasks.answers import AnswerSpace
from ..training.calibration import calibrate
from ..training.clock import Clock
from ..training.control import ControllerObjective
from ..training.drilling import CHECKED_DRILLS
from ..training.label_trie import prepare_probe
from ..training.loop import train
from ..training.marking import marks_recipe
from ..training.probe import labels_in
from ..training.sampled_softmax import HeadSampler
from ..training.sharding import load_sharded
from ..training.stage_b import Practice, first_states, train_editor
from ..training.states import StateStore
from ..training.stores import Stores
from ..training.stream import Stream
from .registry import Cost, Setup, Stages, SystemSpec, register_system
from .sizing import count_parameters, planned_editor, planned_tokens

TYPICAL_CONTEXT = 40  # tokens of a suite prompt, for operation counts
ANSWER_TOKENS = 2  # of a suite item, for estimates


@register_system
class Prisme(SystemSpec):
    name = "prisme"
    inference = "one pass, then 0-8 actions"
    stages = ("B", "C", "D")
    is_size_matched = True
    reads_frozen_states = True
    has_oracles = True
    kind: str | None = None  # of editor; by default the config's

    def build(self, setup: Setup) -> PrismeForCausalLM:
        model = self._starting_model(setup)
        inputs = setup.inputs
        prompting = inputs.prompting
        task = setup.config.task
        if prompting.labels and task and task.version > 1 and isinstance(model.editor, MarksEditor):
            encode = partial(prompting.encode_answers, inputs.tokenizer)
            labels, earlier = encode(prompting.labels), encode(task.earlier_labels)
            prepare_probe(model, labels, earlier, are_copied(inputs.examples["training"]))
        elif prompting.labels or not model.config.span_vocabulary:
            # A stored fit goes on with the kind of probe that it began with.
            count = len(labels_in(inputs.rows("training"))) if prompting.labels else 0
            model.editor.expect_labels(count)
        return model

    def _starting_model(self, setup: Setup) -> PrismeForCausalLM:
        dtype = setup.config.backbone.dtype
        backbone = load_sharded(setup.backbone, dtype) if in_lockstep() else setup.load_backbone()
        stored = setup.context.folder / STORED_ADAPTER
        start_from = str(stored) if stored.exists() else setup.config.init_from
        if start_from and self.kind is None:  # the controls start from nothing
            start = load_model(start_from, backbone=backbone).editor
            settings = self._settings(setup.config, setup.seed)
            settings |= {name: getattr(start.settings, name) for name in SHAPE_NAMES}
            torch.manual_seed(setup.seed)
            return PrismeForCausalLM.from_editor(backbone, start, **settings)
        require_makeable(setup.config.editor, setup.context.label)
        return self._attach(setup.config, backbone, setup.seed, setup.inputs.tokenizer)

    def train(self, model: PrismeForCausalLM, setup: Setup) -> Stages:
        """A stage that has already finished only loads its checkpoint."""
        inputs = setup.inputs
        practice = self._practice(model, setup)
        stores = self._stores(model, setup, practice)
        stages = self._train_editor(model, setup, stores, practice)
        sampled_tokens = setup.config.adapter_training.sampled_tokens
        sampler = HeadSampler(model.backbone, inputs.rows("training"), sampled_tokens)
        if setup.until != "B":
            timetable.begin("the controller")
            recipe = setup.config.controller_training
            data = inputs.controller_rows()
            states = stores["controller"]
            objective = ControllerObjective(model, data, recipe, setup.seed, states, sampler)
            stages["C"] = train(objective, recipe, setup.context.part("C"))
        if setup.until == "D":
            stages["D"] = self._calibrate(model, setup, stores["calibration"], sampler)
        model.editor.requires_grad_()
        return stages

    def export(self, model: PrismeForCausalLM, setup: Setup) -> Any:
        if in_lockstep():  # saving reads the backbone's weights, to sign the adapter
            backbone = read_lm(setup.backbone)
            model = PrismeForCausalLM.from_editor(backbone, model.editor)
        return to_adapter(model) if setup.config.backbone.pretrained else model

    def record(self, model: PrismeForCausalLM, stages: Stages) -> dict[str, Any]:
        operations = asdict(Operations.of(model, TYPICAL_CONTEXT))
        return super().record(model, stages) | {"operations": operations}

    def dials(self, config: StudyConfig) -> list[Dial]:
        spec = config.evaluation
        # Budget 0 repeats the backbone's scores. Only the pre-registered claims need it shown.
        dials = [] if config.task else [Dial(spec.schedules[0], 0)]
        dials += [Dial(router, n) for router in spec.schedules for n in spec.budgets if n]
        return dials + [Dial(router, max(spec.budgets)) for router in spec.adaptive]

    def cost(self, config: StudyConfig) -> Cost:
        recipe = config.adapter_training
        editor = planned_editor(config, config.backbone.width, self.kind or "sparse")
        added = count_parameters(editor)
        tokens = planned_tokens(recipe)
        text_scored = recipe.text_rows * config.data.scored_per_window
        scored = recipe.steps * (recipe.batch_size * ANSWER_TOKENS + text_scored)
        head = config.backbone.width * config.backbone.vocab_size
        operations = 2 * added * tokens + (16 * added + 4 * head) * scored
        if not isinstance(editor, MarksEditor):
            return Cost(added, recipe.steps, tokens, operations)
        marks = marks_recipe(recipe, config.data.adapter_items)
        marked = planned_tokens(marks)
        actions = fmean(editor.settings.training_budgets)
        marking = 6 * count_parameters(editor.marks) * actions * marked
        return Cost(added, recipe.steps + marks.steps, tokens + marked, operations + marking)

    @torch.no_grad()
    def for_timing(self, config: StudyConfig, backbone: PreTrainedModel) -> PrismeForCausalLM:
        """Untrained routers decide nothing. Entropy and norm get their worst case, never stopping;
        the controller does all its work, and is wired to stop after two actions."""
        model = self._attach(config, backbone, seed=0)
        model.config.update({"entropy_threshold": 0.0, "norm_threshold": 0.0})
        script_controller(model.editor.controller)
        return model

    def _settings(self, config: StudyConfig, seed: int) -> dict[str, Any]:
        return config.editor | {
            "editor": self.kind or config.editor["editor"],
            "route_seed": config.editor["route_seed"] or seed,
        }

    def _attach(
        self, config: StudyConfig, backbone: Any, seed: int, tokenizer: Any = None
    ) -> PrismeForCausalLM:
        torch.manual_seed(seed)  # again, since loading a backbone may draw numbers
        settings = self._settings(config, seed)
        return PrismeForCausalLM.from_backbone(backbone, tokenizer=tokenizer, **settings)

    def _calibrate(
        self, model: PrismeForCausalLM, setup: Setup, rows: StateStore, sampler: HeadSampler
    ) -> dict[str, Any]:
        clock = Clock(setup.context.part("D").folder)
        if chosen := stored_thresholds(setup.context.folder):
            for outcome in chosen.values():
                model.config.update(outcome["settings"])
        else:
            chosen = calibrate(model, rows, setup.inputs.seen_by_controller(), sampler)
        on_first_rank(clock.save)
        return clock.read() | {"complete": True, "chosen": chosen}

    def _practice(self, model: PrismeForCausalLM, setup: Setup) -> Practice:
        """It is judged on validation rows, and only new marks are drilled."""
        inputs = setup.inputs
        recipe = setup.config.adapter_training
        examples = inputs.examples["training"]
        has_salience = isinstance(model.editor, MarksEditor) and model.editor.marks.salience
        if not (has_salience and recipe.check_every):
            return Practice()
        has_spans = recipe.points and inputs.prompting.spans
        spans = AnswerSpace(inputs.tokenizer, inputs.prompting) if has_spans else None
        rows = inputs.rows("training")
        haystack = Haystack(inputs.tokenizer, rows, recipe.rewords) if recipe.buries else None
        if not recipe.drill_steps or (setup.config.init_from and self.kind is None):
            return Practice(haystack, spans=spans)
        count = CHECKED_DRILLS + min(recipe.drill_steps * recipe.batch_size, MOST_DRILLS)
        drills = write_drills(examples, inputs.tokenizer, count, setup.seed)
        return Practice(haystack, drills, spans)

    def _stores(self, model: PrismeForCausalLM, setup: Setup, practice: Practice) -> Stores:
        """Computed once for all editors and seeds. Those that are read most come first."""
        inputs = setup.inputs
        data = inputs.adapter_rows()
        recipe = setup.config.adapter_training
        examples = first_states(data.examples, recipe) if practice.haystack else data.examples
        wanted = {"examples": examples, "text": data.text}
        if recipe.check_every:
            wanted["validation"] = inputs.rows("validation")
        wanted |= inputs.gate_rows()
        if practice.haystack and "ordinary" in wanted:
            wanted["buried"] = practice.haystack.sample(context_length(model.backbone))
        wanted |= {part: inputs.rows(part) for part in ("controller", "calibration")}
        cap_gb = setup.config.states_cap_gb
        work = setup.context.part("states").folder
        stores = Stores(model.backbone, model.editor.taps, setup.states, cap_gb, work)
        stores.add(wanted)
        return stores

    def _train_editor(
        self, model: PrismeForCausalLM, setup: Setup, stores: Stores, practice: Practice
    ) -> Stages:
        budgets = model.config.training_budgets
        recipe = setup.config.adapter_training
        stream = Stream(setup.inputs.adapter_rows(), recipe, budgets, setup.seed)
        stages = train_editor(model, stream, stores, setup.context, practice)
        # Every editor is charged for the states, though only the first computes them.
        costs = [store.cost for store in dict.fromkeys(stores.values())]
        costs += [cost_of_writing(setup.inputs.written)] if "ordinary" in stores else []
        cost = {key: sum(each[key] for each in costs) for key in costs[0]}
        return {"states": cost | {"complete": True, "rows": len(stores["examples"].rows)}} | stages


@register_system
class Dense(Prisme):
    """The dense editor: PRISME's weights, but every action writes all 16 slots."""

    name = "dense"
    title = "The dense editor"
    kind = "dense"
    has_oracles = False


@register_system
class Recurrent(Dense):
    """The recurrent adapter: one state and no slots, with as many parameters as PRISME."""

    name = "recurrent"
    title = "The recurrent adapter"
    kind = "recurrent"

    def dials(self, config: StudyConfig) -> list[Dial]:
        """Routers that differ only in their pairs of slots are all one to it."""
        repeats = {"random", "fixed", "value-stop"} - {config.evaluation.schedules[0]}
        return [dial for dial in super().dials(config) if dial.router not in repeats]
