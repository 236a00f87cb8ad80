"""The pointer learns alone, from where each answer stands in its prompt."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.rows import Indices, TokenBatch, TokenRows
from ..model import PrismeForCausalLM
from ..model.backbone import head_weight_of
from ..model.matching import Prompts, matched
from ..model.memory import position_ids_of
from ..model.pointer import EXCLUDED, OTHER_ANSWERS, SPAN_TOKENS, WIDTH
from ..model.span_probe import SpanProbe, span_checksums
from ..ranks import map_shared
from ..tasks.answers import AnswerSpace
from .borrowing import Sample, borrow_heads
from .editing import ALL_RIGHT, EditorBatch, PartObjective, dropout
from .recipe import Recipe
from .span_tables import fill_tables
from .states import StateStore
from .stream import Stream
from .validation import Check

_PASSES = 8
_FEWEST_STEPS = 100
_CHECKS = 6
_LEAST_SHORT = 0.8  # the share of the answers that must be short enough to be pointed at
_DECAY_ROWS = 600  # with so many, the weight decay is 1; fewer rows need more
_BATCH_TOKENS = 2048
SAMPLE_TOKENS = 12_288  # on which heads are borrowed, and the inputs standardised


def pointer_recipe(glance: Recipe, rows: int) -> Recipe:
    steps = min(glance.steps, max(_FEWEST_STEPS, _PASSES * math.ceil(rows / glance.batch_size)))
    changes = {
        "steps": steps,
        "check_every": math.ceil(steps / _CHECKS),
        "optimiser": "adamw",
        "learning_rate": 0.02,
        "warmup_steps": 10,
        "decay_share": 0.7,
        "weight_decay": float(np.clip(_DECAY_ROWS / rows, 0.3, 3)),
        "average_steps": steps // 4,
        "length_pool": 8,
        "text_rows": 0,
        "sampled_tokens": 0,
    }
    return glance.model_copy(update=changes)


@torch.no_grad()
def prepare_pointer(
    model: PrismeForCausalLM, space: AnswerSpace, examples: StateStore, seed: int
) -> bool:
    """Give the editor a probe of spans, or go on from its own. Not if the answers are too long."""
    editor = model.editor
    rows = examples.rows
    if np.mean(rows.answer_lengths <= SPAN_TOKENS + len(space.opening)) < _LEAST_SHORT:
        return False
    is_new = editor.settings.span_vocabulary != len(space.tokenizer)
    if is_new:
        torch.manual_seed(seed)
        editor.expect_spans(len(space.tokenizer))
    fill_tables(editor.probe, space, rows, editor.reader, head_weight_of(model.backbone))
    if is_new:
        groups = rows.sample(SAMPLE_TOKENS, _BATCH_TOKENS)
        batches = [rows.batch(group).to(model.device) for group in groups]
        samples = [_sample(editor, space, examples, batch) for batch in batches]
        borrow_heads(editor.probe.heads, model.backbone, samples)
        inputs = []
        for batch in batches:
            prompts, last = _prompts(editor, space, examples, batch)
            inputs.append(matched(prompts, last)[prompts.mask])
        editor.probe.pointer.fit_normalisation(torch.cat(inputs))
    return True


class PointerObjective(PartObjective):
    """An answer that stands in several places may be pointed at in any of them."""

    def __init__(
        self,
        model: PrismeForCausalLM,
        stream: Stream,
        space: AnswerSpace,
        examples: StateStore,
        validation: StateStore,
    ) -> None:
        super().__init__(model, stream, [examples], validation)
        self.space = space

    def trains(self, name: str) -> bool:
        return name.startswith("probe.")

    def forward(self, part: EditorBatch) -> Tensor:
        device = self.frozen[0].device
        micro = part.micro
        channels = self.editor.settings.code_size + WIDTH
        recipe = self.stream.recipe
        kept = dropout(micro.route_seeds.to(device), channels, recipe.feature_dropout)
        losses, _, _ = self._judged(self.states[0], micro.batch.to(device), kept)
        return losses.sum() * float(micro.weights.any()) / recipe.batch_size  # 0 if spare

    def is_finished(self, checks: Sequence[Check]) -> bool:
        return checks[-1]["exact_match"] >= ALL_RIGHT

    @torch.no_grad()
    def _scores(self, rows: TokenRows, store: StateStore) -> tuple[float, float]:
        """The loss is for a whole answer, of those that can be pointed at."""

        def run(group: Indices) -> list[float]:
            batch = rows.batch(group).to(store.lm.device)
            return [float(each.sum()) for each in self._judged(store, batch)]

        loss, right, found = np.sum(map_shared(run, rows.by_length(_BATCH_TOKENS)), 0).tolist()
        return right / len(rows), loss / max(1, found)

    def _judged(
        self, store: StateStore, batch: TokenBatch, kept: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's loss, whether it is right, and whether its answer can be pointed at."""
        logits = self.editor.probe.logits(*_prompts(self.editor, self.space, store, batch), kept)
        is_right = _is_answer(self.editor.probe, self.space, batch) & (logits > EXCLUDED / 2)
        is_found = is_right.any(1)
        losses = logits.logsumexp(1) - logits.where(is_right, EXCLUDED).logsumexp(1)
        return losses * is_found, is_right.gather(1, logits.argmax(1, keepdim=True)), is_found


def _is_answer(probe: SpanProbe, space: AnswerSpace, batch: TokenBatch) -> Tensor:
    """For each of the probe's logits."""

    def checksums(ids: Tensor) -> Tensor:
        return probe.facts_of(ids).checksum

    is_written = batch.scored & (batch.scored.cumsum(1) > len(space.opening))
    answer = (checksums(batch.targets) * is_written).sum(1, keepdim=True)
    others = [checksums(answer.new_tensor(ids)).sum() for ids in space.other_answers]
    is_other = F.pad(answer == answer.new_tensor(others), (0, OTHER_ANSWERS - len(others)))
    is_span = span_checksums(checksums(batch.input_ids)).flatten(1) == answer
    # A "no" in the text is not what the answer "no" means.
    return torch.cat([is_span & ~is_other.any(1, keepdim=True), is_other], 1)


def _sample(editor: Any, space: AnswerSpace, store: StateStore, batch: TokenBatch) -> Sample:
    prompts, last = _prompts(editor, space, store, batch)
    features = editor.reader.standardised(store[batch]).unflatten(-1, store.shape)
    is_span = _is_answer(editor.probe, space, batch)[:, :-OTHER_ANSWERS]
    starts_answer = is_span.unflatten(1, (-1, SPAN_TOKENS)).any(2) & ~prompts.is_blank
    return Sample(batch, features, last, prompts.asks, prompts.is_text, starts_answer)


def _prompts(
    editor: Any, space: AnswerSpace, store: StateStore, batch: TokenBatch
) -> tuple[Prompts, Tensor]:
    """As the probe sees them, and the position of each one's last token."""
    reader = editor.reader
    ids = batch.input_ids
    text = reader(head_weight_of(store.lm), ids, position_ids_of(batch.mask)).memory
    features = reader.standardised(store[batch])
    states = editor.probe.states_of(features, reader.principal_components(features))
    last = batch.scored.int().argmax(1) + len(space.opening)
    mask = torch.arange(ids.shape[1], device=ids.device) <= last[:, None]
    return editor.probe.prompts(ids, text.words, text.pieces, states, mask), last
