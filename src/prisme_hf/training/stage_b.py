"""Stage B in order: each part of the editor learns alone, and then they are weighed."""

from collections.abc import Mapping
from typing import Any

from ..model import PrismeForCausalLM
from ..ranks import on_first_rank
from .clock import Clock
from .editing import EditorObjective, GlanceObjective
from .gating import fit_gate
from .loop import TrainingJob, train
from .marking import MarksObjective, marks_recipe
from .probe import teach_labels
from .states import StateStore
from .stream import Stream
from .weighing import weigh


def train_editor(
    model: PrismeForCausalLM, stream: Stream, stores: Mapping[str, StateStore], job: TrainingJob
) -> dict[str, dict[str, Any]]:
    """Returns each part's record.

    `stores` has `examples`, and `validation` or `controller` rows that are not among them. The gate
    is fitted if it also has a corpus's `text`, or the backbone's `ordinary` text and `requests`.
    """
    editor = model.editor
    has_parts = editor.learns_in_parts
    sources = [stores[name] for name in ("examples", "text") if name in stores]

    def learn(name: str, kind: type[EditorObjective], own: Stream) -> dict[str, Any]:
        objective = kind(model, own, sources, stores.get("validation"))
        return train(objective, own.recipe, job.part(name))

    records = {"B": learn("B", GlanceObjective if has_parts else EditorObjective, stream)}
    if has_parts:
        recipe = marks_recipe(stream.recipe, len(stream.data.examples))
        own = Stream(stream.data, recipe, editor.settings.training_budgets, stream.seed)
        records["marks"] = learn("marks", MarksObjective, own)

    clock = Clock(job.part("settling").folder)
    unseen = stores.get("validation") or stores["controller"]
    if has_parts and editor.probe:
        teach_labels(editor, stores["examples"], unseen)
    trust = {"trust": weigh(model, unseen)} if has_parts else {}
    if others := [stores[name] for name in ("text", "ordinary", "requests") if name in stores]:
        fit_gate(model, stores["examples"], unseen, others, stores.get("reworded"))
    on_first_rank(clock.save)
    return records | {"settling": clock.read() | {"complete": True} | trust}
