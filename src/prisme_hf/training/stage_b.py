"""Stage B in order: each part of the editor learns alone, and then they are weighed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .. import timetable
from ..allocator import release_free_memory
from ..data.burying import Haystack
from ..data.rows import TokenRows
from ..model import PrismeForCausalLM
from ..ranks import in_lockstep, on_first_rank
from ..tasks.answers import AnswerSpace
from .checkpoint import CHECKPOINT
from .clock import Clock
from .drilling import CHECKED_DRILLS, DRILL_BUDGETS, DrillObjective, drill_recipe
from .editing import EditorObjective, GlanceObjective
from .gating import fit_gate
from .loop import TrainingContext, train
from .marking import MarksObjective, marks_recipe
from .marks_losses import objective_for
from .pointing import PointerObjective, pointer_recipe, prepare_pointer
from .probe import teach_labels
from .recipe import Recipe
from .stores import Stores
from .stream import Stream, TrainingRows
from .weighing import weigh

Record: TypeAlias = dict[str, Any]
Records: TypeAlias = dict[str, Record]

# Beyond so many tokens of stories, the marks learn from the tokens alone, and states are computed
# for a sample until it is known whether the other parts need more.
_MANY_TOKENS = 2**18
_SAMPLE_TOKENS = 2**16
_ACTIONS_ON_A_CPU = 12_288  # of the marks' tokens in one pass, which then holds about 0.4 GB
_FEW_STEPS = 150  # of a glance that the marks do not need
_DRILLED, _UNDRILLED = "marks", "undrilled-marks"  # the names of their checkpoints
_TRIAL_STEPS = 100  # after which the marks are compared with and without drills
_CLEARLY_LEARNING = 0.9  # an exact match at which there is no need to compare
_CLEAR_LEAD = 0.1  # in exact match
_CLEAR_GAIN = 0.95  # the ratio of two validation losses that decides for the lower
_ROWS_WITH_AN_ASIDE = 256
_SLIGHT_LOSS = 0.01  # in exact match


@dataclass(frozen=True)
class Practice:
    """What the parts get beside a task's rows. It needs no pass of the backbone."""

    haystack: Haystack | None = None
    drills: TokenRows | None = None
    spans: AnswerSpace | None = None


def first_states(rows: TokenRows, recipe: Recipe) -> TokenRows:
    """Of the training rows of stories, those whose states are computed before the marks learn."""
    is_sampled = not in_lockstep() and rows.lengths.sum() > _MANY_TOKENS
    return all_states(_first_tokens(rows, _SAMPLE_TOKENS) if is_sampled else rows, recipe)


def all_states(rows: TokenRows, recipe: Recipe) -> TokenRows:
    """Those whose states are computed if the marks need help."""
    return _first_tokens(rows, recipe.state_tokens) if recipe.state_tokens else rows


def _first_tokens(rows: TokenRows, tokens: int) -> TokenRows:
    return rows[: 1 + int(np.searchsorted(rows.lengths.cumsum(), tokens))]


def train_editor(
    model: PrismeForCausalLM,
    stream: Stream,
    stores: Stores,
    context: TrainingContext,
    practice: Practice,
) -> Records:
    """Returns each part's record.

    `stores` has `examples`, and `validation` or `controller` rows that are not among them. The gate
    is fitted if it also has a corpus's `text`, or the backbone's `ordinary` text and `requests`.
    """
    editor = model.editor
    has_parts = editor.learns_in_parts
    if has_parts:
        marks, records = _train_marks(model, stream, stores, context, practice)
        records = _train_helpers(model, stream, stores, context, marks, practice.spans) | records
    else:
        whole = EditorObjective(
            model, stream, stores.among("examples", "text"), stores.get("validation")
        )
        records = {"B": train(whole, stream.recipe, context.part("B"))}

    timetable.begin("the gate")
    release_free_memory()
    clock = Clock(context.part("settling").folder)
    unseen = stores.get("validation") or stores["controller"]
    if editor.settings.label_count and teach_labels(editor, stores["examples"], unseen):
        editor.trust.data.copy_(editor.trust.new_tensor([0, 0, 0, 1]))  # the probe alone
    elif has_parts:
        weigh(model, unseen)
    trust = {"trust": editor.trust.tolist()} if has_parts else {}
    if others := stores.among("text", "ordinary", "requests"):
        release_free_memory()
        fit_gate(model, stores["examples"], unseen, others, stores.among("reworded", "buried"))
    on_first_rank(clock.save)
    return records | {"settling": clock.read() | {"complete": True} | trust}


def _train_marks(
    model: PrismeForCausalLM,
    glance: Stream,
    stores: Stores,
    context: TrainingContext,
    practice: Practice,
) -> tuple[MarksObjective, Records]:
    marks = model.editor.marks
    recipe = marks_recipe(glance.recipe, len(glance.data.examples))
    budgets = model.editor.settings.training_budgets
    most_actions = _ACTIONS_ON_A_CPU if model.device.type == "cpu" else None
    stream = Stream(glance.data, recipe, budgets, glance.seed, most_actions)
    states = [stores["examples"]]

    records: Records = {}
    if practice.haystack:
        model.editor.expect_prose()
    if practice.drills:
        marks.ignore_states()  # which drills lack, and which would later come as noise
        undrilled = copy.deepcopy(marks.state_dict())
        rows = TrainingRows(practice.drills[CHECKED_DRILLS:])
        drills = Stream(rows, drill_recipe(recipe), DRILL_BUDGETS, glance.seed)
        drilling = DrillObjective(model, drills, states, practice.drills[:CHECKED_DRILLS])
        drills_context = context.part("drills", timetable.begin("drills"))
        records["drills"] = train(drilling, drills.recipe, drills_context)

    deadline = timetable.begin("the marks")
    kind = objective_for(model)

    def learn(name: str, pause_at: int | None = None) -> tuple[MarksObjective, Record]:
        """From the checkpoint of this name, if there is one, and else from the present weights."""
        own = kind(model, stream, states, stores.get("validation"), practice.haystack)
        own.has_spans = practice.spans is not None
        paused_at = _TRIAL_STEPS if practice.drills else 0
        return own, train(own, recipe, context.part(name, deadline), pause_at, paused_at)

    chosen = _DRILLED
    if practice.drills:
        was_compared = on_first_rank((context.part(_UNDRILLED).folder / CHECKPOINT).exists)
        chosen, discarded = _choose_marks(learn, undrilled, was_compared)
        records |= {"discarded-marks": discarded | {"complete": True}} if discarded else {}
        records["drills"]["kept"] = chosen == _DRILLED

    objective, records["marks"] = learn(chosen)
    if marks.salience and "best" in records["marks"]:
        if objective.is_far_behind(records["marks"]["best"]["loss"]):
            marks.salience.ignore_text()  # so that marks of no use cost little in a long text
        elif practice.haystack:
            _prepare_for_new_texts(objective, practice.haystack)
    return objective, records


def _prepare_for_new_texts(objective: MarksObjective, haystack: Haystack) -> None:
    editor = objective.editor
    editor.keep_asides(bool(haystack.asides) or _reads_past_asides(objective, haystack))
    if not (
        objective.reads_states
        and objective.scores(with_states=True)[1] < _CLEAR_GAIN * objective.validate()[1]
    ):
        editor.marks.ignore_states()  # those of a long text are unlike those of training


def _reads_past_asides(objective: MarksObjective, haystack: Haystack) -> bool:
    """Whether marks on a little prose cost nothing, in validation rows with and without some."""
    assert objective.validation is not None
    plain = objective.validation.rows[:_ROWS_WITH_AN_ASIDE]
    with_a_sentence, _ = haystack.bury(plain, np.arange(len(plain)), 1, is_varied=False)

    def exact_match(rows: TokenRows, keeps: bool) -> float:
        objective.editor.keep_asides(keeps)
        return objective.marks_scores(rows, None)[0]

    return all(
        exact_match(rows, keeps=True) >= exact_match(rows, keeps=False) - _SLIGHT_LOSS
        for rows in (with_a_sentence, plain)
    )


def _choose_marks(
    learn: Callable[[str, int], tuple[MarksObjective, Record]],
    undrilled: dict[str, Any],
    was_compared: bool,
) -> tuple[str, Record | None]:
    """Whether drilled or undrilled marks train on; and the other's record, if both were tried.

    In a resumed fit, those that have passed the trial's steps were chosen before.
    """
    objective, drilled = learn(_DRILLED, _TRIAL_STEPS)
    exact_match, loss = objective.validate()
    is_settled = drilled["steps"] > _TRIAL_STEPS or exact_match >= _CLEARLY_LEARNING
    if is_settled and not was_compared:
        return _DRILLED, None
    objective.editor.marks.load_state_dict(undrilled)
    objective, plain = learn(_UNDRILLED, _TRIAL_STEPS)
    # A lower loss is not enough: undrilled marks that only guess soon have a low one.
    plain_match, plain_loss = objective.validate()
    is_ahead = plain_loss < _CLEAR_GAIN * loss and plain_match > exact_match + _CLEAR_LEAD
    if plain["steps"] > _TRIAL_STEPS or (is_ahead and not is_settled):
        return _UNDRILLED, drilled
    return _DRILLED, plain


def _train_helpers(
    model: PrismeForCausalLM,
    stream: Stream,
    stores: Stores,
    context: TrainingContext,
    marks: MarksObjective,
    spans: AnswerSpace | None,
) -> Records:
    """The pointer and the glance. Unless the marks need no help, the backbone reads all rows."""
    recipe = stream.recipe
    data = stream.data
    to_beat = marks.validate()[0] if marks.haystack else 0
    is_needless = marks.haystack is not None and marks.needs_no_help(to_beat)
    if not is_needless and len(stores["examples"].rows) < len(data.examples):
        stores.add({"examples": all_states(data.examples, recipe)})
    if len(stores["examples"].rows) < len(data.examples):
        data = TrainingRows(stores["examples"].rows, None, data.text)

    records: Records = {}
    spans = None if is_needless else spans
    deadline = timetable.begin("the pointer") if spans else None
    if spans and prepare_pointer(model, spans, stores["examples"], stream.seed):
        own = pointer_recipe(recipe, len(data.examples))
        pointing = Stream(TrainingRows(data.examples), own, [1], stream.seed)
        pointer = PointerObjective(model, pointing, spans, stores["examples"], stores["validation"])
        records["pointer"] = train(pointer, own, context.part("pointer", deadline))
        to_beat = max(to_beat, records["pointer"].get("best", {}).get("exact_match", 0))

    if is_needless:
        recipe = _shortened(recipe, _FEW_STEPS)
    elif (records or model.editor.marks.classify) and recipe.least_gain:  # it only seconds those
        recipe = _shortened(recipe, max(_FEW_STEPS, recipe.steps // 2))
    stream = Stream(data, recipe, model.editor.settings.training_budgets, stream.seed)
    states = stores.among("examples", "text")
    glance = GlanceObjective(model, stream, states, stores.get("validation"))
    glance.to_beat = to_beat
    return {"B": train(glance, recipe, context.part("B", timetable.begin("the glance")))} | records


def _shortened(recipe: Recipe, most_steps: int) -> Recipe:
    steps = min(recipe.steps, most_steps)
    check_every = min(recipe.check_every, max(1, steps // 3))
    changes = {"steps": steps, "check_every": check_every, "average_steps": steps // 4}
    return recipe.model_copy(update=changes)
