"""What a fit will cost, from the time that one batch takes on this machine."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from ..config.study import StudyConfig
from ..data.generated_negatives import LENGTH, ROWS
from ..data.rows import TokenBatch, TokenRows
from ..methods.registry import BACKBONE, SUBJECT
from ..model import PrismeForCausalLM
from ..model.backbone import logits_of, text_config
from ..model.features import Features
from ..model.settings import MAX_BUDGET, STUDY_BUDGETS
from ..ranks import on_first_rank, world
from ..tasks.user import UserTask
from ..terminal import duration
from ..timetable import Phase
from ..training.editing import EditorObjective, GlanceObjective
from ..training.loop import make_optimiser
from ..training.marking import marks_recipe
from ..training.marks_losses import TokenObjective
from ..training.peak_memory import PeakMemory
from ..training.pointing import SAMPLE_TOKENS, pointer_recipe
from ..training.recipe import Recipe
from ..training.stage_b import all_states, first_states
from ..training.states import StateStore, gigabytes
from ..training.stream import Stream, TrainingRows
from ..training.teacher_forcing import batch_tokens, read_features
from .checks import Checked

_PROBE_TOKENS = 4096  # at most, in the batch that is timed
_HEAD_TOKENS = 64
# What fits usually take. Validation ends a part early, and nothing can tell how early.
_SHARE_OF_STEPS = 0.75
_DRILL_STEPS = 450
_DRILL_TOKENS = 45  # a row of a task with so many takes as long as a drill
_STORY_GLANCE_STEPS = 100
_GATE_TOKENS = 6000  # of the backbone's own text and of other requests
_FIXED_SECONDS = 8  # of a phase, for what does not grow with the data
_SCORING_MEGABYTES = 500


class Pace(NamedTuple):
    """In seconds."""

    token: float  # that the backbone reads
    head: float  # for one token's logits
    marks_step: float
    glance_step: float
    action: float  # of one token, with no gradient
    megabytes: float  # in use at the peak of those steps


class Estimator:
    def __init__(self, checked: Checked, task: UserTask, config: StudyConfig, seeds: int) -> None:
        self.checked = checked
        self.task = task
        self.seeds = seeds
        self.pace = on_first_rank(lambda: _measure(checked, config))

    def seconds(self, config: StudyConfig) -> float:
        return sum(phase.seconds for phase in self.phases(config))

    def phases(self, config: StudyConfig) -> list[Phase]:
        """Under the names by which they `timetable.begin`."""
        pace = self.pace
        recipe = config.adapter_training
        rows = self.checked.rows
        training = self._training(config)
        calibration = rows["calibration"][: config.data.calibration_items]
        ranks = world().num_processes

        drill = pace.marks_step * min(1, _DRILL_TOKENS / training.lengths.mean())
        marks = _SHARE_OF_STEPS * marks_recipe(recipe, len(training)).steps
        glance = _SHARE_OF_STEPS * recipe.steps
        prompting = self.checked.prompting
        glance = glance / 2 if prompting.labels or prompting.spans else glance
        # Stories mostly need no pointer. Its step takes about as long as the glance's.
        has_pointer = prompting.spans and not recipe.buries
        pointer = pointer_recipe(recipe, len(training)).steps * pace.glance_step
        pointer += 2 * min(SAMPLE_TOKENS, training.lengths.sum()) * pace.token  # to borrow heads
        glance = min(glance, _STORY_GLANCE_STEPS) if recipe.buries else glance
        # The controller's rows have one rollout, and the calibration rows two.
        rollouts = 3 * MAX_BUDGET * calibration.answer_lengths.sum() * pace.action / ranks
        each_seed = [
            Phase("drills", min(recipe.drill_steps, _DRILL_STEPS) * drill, True),
            Phase("the marks", marks * pace.marks_step, True),
            Phase("the pointer", pointer * has_pointer, True),
            Phase("the glance", glance * pace.glance_step, True),
            Phase("the gate", _FIXED_SECONDS),
            Phase("the controller", rollouts + _FIXED_SECONDS),
        ]
        text = 2 * (_GATE_TOKENS * pace.token + ROWS * LENGTH * pace.head)
        return [
            Phase("ordinary text", text),
            Phase("the backbone's states", self._state_tokens(config) * pace.token / ranks),
            *[phase for phase in each_seed if phase.seconds] * self.seeds,
            Phase("scoring", self._scoring() / ranks + 2 * _FIXED_SECONDS),
        ]

    def in_words(self, config: StudyConfig, seconds_allowed: float | None) -> str:
        recipe = config.adapter_training
        phases = self.phases(config)
        seconds = sum(phase.seconds for phase in phases)
        least = sum(phase.seconds for phase in phases if not phase.can_stop_early)
        if seconds_allowed is not None:
            seconds = max(least, min(seconds, seconds_allowed))
        memory = (self.pace.megabytes + _SCORING_MEGABYTES) / 1e3
        disk = self._gigabytes(config, self._state_tokens(config))
        line = f"It will take about {duration(seconds)}, {memory:.1f} GB of memory "
        line += f"and {disk:.1f} GB of disk."
        if recipe.buries:
            training = self._training(config)
            every, first = (part(training, recipe).lengths for part in (all_states, first_states))
            if more := int(every.sum() - first.sum()):
                line += " If the answers need the backbone's help, add "
                line += f"{duration(more * self.pace.token)} and "
                line += f"{self._gigabytes(config, more):.1f} GB of disk."
        if rivals := [name for name in config.systems if name not in (BACKBONE, SUBJECT)]:
            line += f" That leaves out {', '.join(rivals)}."
        if seconds_allowed is not None and least > seconds_allowed:
            line += " That is past --max-minutes: reading and scoring the rows take so long."
        return line

    def _training(self, config: StudyConfig) -> TokenRows:
        return self.checked.rows["training"][: config.data.adapter_items]

    def _state_tokens(self, config: StudyConfig) -> int:
        recipe = config.adapter_training
        training = self._training(config)
        training = first_states(training, recipe) if recipe.buries else training
        calibration = self.checked.rows["calibration"][: config.data.calibration_items]
        return int(training.lengths.sum() + 2 * calibration.lengths.sum()) + _GATE_TOKENS

    def _gigabytes(self, config: StudyConfig, tokens: int) -> float:
        size = gigabytes(tokens, config.editor["taps"], text_config(self.checked.lm).hidden_size)
        return min(size, config.states_cap_gb)

    def _scoring(self) -> float:
        """Each answer is generated and teacher-forced, at every budget and by the controller."""
        pace = self.pace
        rows = self.checked.rows
        prompting = self.checked.prompting
        dials = len(STUDY_BUDGETS) + 1
        actions = sum(STUDY_BUDGETS) + MAX_BUDGET / 2
        thinking = 2 * self.seeds * (actions * pace.action + dials * pace.head)
        seconds = rows["calibration"].lengths.sum() * pace.token  # to calibrate probabilities
        for split in (rows[name] for name in self.task.split_names()):
            readings = 2 if prompting.labels else 1  # the linear probe has its own
            seconds += readings * split.lengths.sum() * pace.token
            seconds += split.answer_lengths.sum() * (thinking + 2 * pace.token)
            seconds += len(split) * prompting.max_new_tokens * (pace.token + pace.head)
        return float(seconds)


class _RandomStates(StateStore):
    """A step takes as long on these as on the backbone's."""

    def __getitem__(self, batch: TokenBatch) -> Features:
        return torch.randn(*batch.mask.shape, *self.shape, device=batch.mask.device).half()


def _measure(checked: Checked, config: StudyConfig) -> Pace:
    lm = checked.lm
    recipe = config.adapter_training
    rows = checked.rows["training"]
    mean = rows.lengths.mean()
    count = min(recipe.batch_size, max(1, int(_PROBE_TOKENS / mean)))
    typical = rows[np.argsort(np.abs(rows.lengths - mean))[:count]]
    model = PrismeForCausalLM.from_backbone(lm, tokenizer=checked.tokenizer, **config.editor)
    model.editor.expect_labels(0)  # those of an earlier fit would come without their trie
    states: list[StateStore] = [_RandomStates(lm, typical, Path(), 0, model.editor.taps)]
    budget = round(fmean(model.editor.settings.training_budgets))

    def step(kind: type[EditorObjective], recipe: Recipe) -> float:
        recipe = recipe.model_copy(update={"batch_size": count, "text_rows": 0})
        stream = Stream(TrainingRows(typical), recipe, [budget], seed=0)
        objective = kind(model, stream, states).to(lm.device)
        optimiser = make_optimiser(objective, recipe)

        def gradients() -> None:
            for part in objective.draw(0).parts:
                objective(part).backward()

        scale = config.adapter_training.batch_size / count
        return scale * _seconds(gradients) + _seconds(optimiser.step, is_warmed=False)

    batch = typical.batch(typical.by_length(batch_tokens(lm))[0]).to(lm.device)
    hidden = torch.randn(_HEAD_TOKENS, text_config(lm).hidden_size, device=lm.device)
    with PeakMemory() as memory:
        with torch.no_grad():
            token = _seconds(lambda: read_features(lm, batch, 1)) / batch.mask.numel()
            head = _seconds(lambda: logits_of(lm, hidden)) / _HEAD_TOKENS
        marks = step(TokenObjective, marks_recipe(recipe, len(rows)))
        glance = step(GlanceObjective, recipe)
    # A forward pass is about a third of a step.
    action = marks / 3 / recipe.batch_size / budget * world().num_processes
    return Pace(token, head, marks, glance, action, memory.megabytes)


def _seconds(work: Callable[[], object], is_warmed: bool = True) -> float:
    """Of the second call, if `is_warmed`, since the first also loads weights and kernels."""
    for _ in range(1 + is_warmed):
        started = time.perf_counter()
        work()
        if world().device.type != "cpu":
            torch.accelerator.synchronize()
    return time.perf_counter() - started
