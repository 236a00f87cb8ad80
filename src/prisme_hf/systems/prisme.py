"""The sparse editor and its controller: stages B to D."""

from dataclasses import asdict
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..config.study import StudyConfig
from ..data.written import cost_of_writing
from ..model import PrismeForCausalLM
from ..model.conversion import to_adapter
from ..ranks import in_lockstep, on_first_rank
from ..scoring.loading import load_model
from ..scoring.operations import Operations
from ..scoring.system import Dial
from ..training.calibration import calibrate
from ..training.clock import Clock
from ..training.control import ControllerObjective
from ..training.editing import EditorObjective
from ..training.gating import finish_gate
from ..training.loop import train
from ..training.sharding import load_sharded
from ..training.states import StateStore
from ..training.stream import Stream
from .registry import register_system
from .sizing import editor_parameters, planned_tokens
from .spec import Cost, Setup, Stages, SystemSpec

TYPICAL_CONTEXT = 40  # tokens of a suite prompt, for operation counts
ANSWER_TOKENS = 2  # of a suite item, for estimates
SCRIPTED_ACTIONS = 2  # of an untrained controller, when it is timed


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
        backbone = load_sharded(setup.backbone) if in_lockstep() else setup.load_backbone()
        model = self._attach(setup.config, backbone, setup.seed)
        if setup.config.init_from and self.kind is None:  # the controls start from nothing
            start = load_model(setup.config.init_from, backbone=backbone)
            model.editor.load_state_dict(start.editor.state_dict())
        return model

    def train(self, model: PrismeForCausalLM, setup: Setup) -> Stages:
        """A stage that has already finished only loads its checkpoint."""
        inputs = setup.inputs
        stores = self._stores(model, setup)
        stages = self._train_editor(model, setup, stores)
        if setup.until != "B":
            recipe = setup.config.controller_training
            data = inputs.controller_rows()
            objective = ControllerObjective(model, data, recipe, setup.seed, stores["controller"])
            stages["C"] = train(objective, recipe, setup.job.part("C"))
        if setup.until == "D":
            clock = Clock(setup.job.part("D").folder)
            chosen = self._calibrate(model, setup, stores["calibration"])
            on_first_rank(clock.record)
            stages["D"] = clock.read() | {"complete": True, "chosen": chosen}
        model.editor.requires_grad_()
        return stages

    def export(self, model: PrismeForCausalLM, setup: Setup) -> Any:
        if in_lockstep():  # saving reads the backbone's weights, to sign the adapter
            backbone = AutoModelForCausalLM.from_pretrained(setup.backbone)
            whole = PrismeForCausalLM.from_backbone(backbone, **model.config.editor_settings())
            whole.editor.load_state_dict(model.editor.state_dict())
            model = whole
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
        added = editor_parameters(config, config.backbone.width, self.kind or "sparse")
        tokens = planned_tokens(recipe)
        text_scored = recipe.text_rows * config.data.scored_per_window
        scored = recipe.steps * (recipe.batch_size * ANSWER_TOKENS + text_scored)
        head = config.backbone.width * config.backbone.vocab_size
        operations = 2 * added * tokens + (16 * added + 4 * head) * scored
        return Cost(added, recipe.steps, tokens, operations)

    @torch.no_grad()
    def for_timing(self, config: StudyConfig, backbone: PreTrainedModel) -> PrismeForCausalLM:
        """Untrained routers decide nothing. Entropy and norm get their worst case, never stopping;
        the controller does all its work, and is wired to stop after two actions."""
        model = self._attach(config, backbone, seed=0)
        model.config.update({"entropy_threshold": 0.0, "norm_threshold": 0.0})
        controller = model.editor.controller
        controller.step[:, 0] = -100
        controller.step[:SCRIPTED_ACTIONS, 0] = 100
        controller.mix.weight[0] = 0
        controller.mix.bias[0] = 0
        controller.predict.weight[0, 0] = 1
        return model

    def _attach(self, config: StudyConfig, backbone: Any, seed: int) -> PrismeForCausalLM:
        settings = config.editor | {
            "editor": self.kind or config.editor["editor"],
            "route_seed": config.editor["route_seed"] or seed,
        }
        torch.manual_seed(seed)  # again, since loading a backbone may draw numbers
        return PrismeForCausalLM.from_backbone(backbone, **settings)

    def _stores(self, model: PrismeForCausalLM, setup: Setup) -> dict[str, StateStore]:
        """Computed once for all editors and seeds. Those that are read most come first."""
        inputs = setup.inputs
        data = inputs.adapter_rows()
        wanted = {"examples": data.examples, "text": data.text}
        if setup.config.adapter_training.check_every:
            wanted["validation"] = inputs.rows("validation")
        if model.config.prisme_format > 1:  # format 1 has no gate
            wanted["ordinary"] = inputs.ordinary_text()
        wanted |= {part: inputs.rows(part) for part in ("controller", "calibration")}
        clock = Clock(setup.job.part("states").folder)  # for the caps
        room = setup.config.states_cap_gb
        by_digest: dict[str, StateStore] = {}  # a fit validates on its calibration rows
        stores = {}
        for name, rows in wanted.items():
            if rows is None:
                continue
            if (digest := rows.digest()) not in by_digest:
                store = StateStore(model.backbone, rows, setup.states, room, model.editor.taps)
                by_digest[digest] = store
                room -= store.stored_gb
            stores[name] = by_digest[digest]
        on_first_rank(clock.record)
        return stores

    def _train_editor(
        self, model: PrismeForCausalLM, setup: Setup, stores: dict[str, StateStore]
    ) -> Stages:
        recipe = setup.config.adapter_training
        # Every editor is charged for the states, though only the first computes them.
        costs = [store.cost for store in dict.fromkeys(stores.values())]
        costs += [cost_of_writing(setup.inputs.written)] if "ordinary" in stores else []
        cost = {key: sum(each[key] for each in costs) for key in costs[0]}
        stream = Stream(
            setup.inputs.adapter_rows(), recipe, model.config.training_budgets, setup.seed
        )
        sources = [stores[name] for name in ("examples", "text") if name in stores]
        objective = EditorObjective(
            model, stream, sources, stores.get("validation"), stores.get("ordinary")
        )
        stage = train(objective, recipe, setup.job.part("B"))
        if "ordinary" in stores:
            finish_gate(model, stores["examples"], stores["ordinary"])
        return {"states": cost | {"complete": True}, "B": stage}

    def _calibrate(
        self, model: PrismeForCausalLM, setup: Setup, states: StateStore
    ) -> dict[str, Any]:
        # The pre-registered study is a test of the controller, so there nothing stands in for it.
        may_fall_back = bool(setup.config.task) and model.config.prisme_format > 1
        return calibrate(model, states, setup.inputs.seen_by_controller(), may_fall_back)
