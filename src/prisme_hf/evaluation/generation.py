"""Greedy answers, and the teacher-forced loss of known text, for many editors and dials."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..allocator import release_free_memory
from ..data.examples import Example
from ..data.prompting import require_within_context
from ..data.rows import Indices, TokenRows
from ..inference.decoding import Generation
from ..inference.engine import Batch
from ..inference.prefixes import PrefixCache, keys_of
from ..inference.references import score_references
from ..inference.system import Dial, System
from ..model.backbone import context_length
from ..ranks import map_shared
from ..training.teacher_forcing import batch_tokens, tokens_at_once
from .prediction import Prediction

# A batch holds the tokens of so many passes of the backbone, if every dial writes a long answer.
PASSES_IN_A_BATCH = 10
# Many dials mostly agree. Room for each would leave batches too small to be worth a call.
_MOST_TEXTS = 24
_REFERENCE_TEXTS = 3  # copies of a text that exist while its reference answer is read

Answerer = tuple[System, Dial]


def batches_of(system: System, rows: TokenRows, answerers: int = 1) -> list[Indices]:
    """All rows, in groups of similar length whose answers fit in memory."""
    longest = rows.prompt_lengths + rows.answer_lengths.clip(min=system.prompting.max_new_tokens)
    texts = min(max(2, answerers), _MOST_TEXTS)
    tokens = PASSES_IN_A_BATCH * batch_tokens(system.backbone)
    groups = replace(rows, lengths=longest).by_length(tokens // texts)
    size = tokens_at_once(system.backbone)
    return [group[at : at + size] for group in groups for at in range(0, len(group), size)]


def prefixes_for(system: System, rows: TokenRows) -> PrefixCache:
    """A cache of the openings that these prompts share."""
    return PrefixCache.for_prompts(keys_of(system.backbone, ids) for ids in rows.prompts())


def predict(
    system: System, examples: Sequence[Example], dials: Sequence[Dial], label: str = "scoring"
) -> dict[Dial, list[Prediction]]:
    """Every example once, in order, at every dial."""
    predictions = predict_together([(system, dial) for dial in dials], examples, label)
    return dict(zip(dials, predictions, strict=True))


@torch.no_grad()
def predict_together(
    answerers: Sequence[Answerer], examples: Sequence[Example], label: str
) -> list[list[Prediction]]:
    """Each one's predictions. They share a backbone, which reads each distinct text once."""
    first, _ = answerers[0]
    rows = first.prompting.encode(first.tokenizer, examples)
    require_within_context(examples, rows.lengths.tolist(), context_length(first.backbone))

    prefixes = prefixes_for(first, rows)

    def run(group: Indices) -> list[tuple[int, tuple[Prediction, ...]]]:
        release_free_memory()
        own = [examples[n] for n in group]
        by_answerer = _predict_batch(answerers, own, rows[group], prefixes)
        return list(zip(group.tolist(), zip(*by_answerer, strict=True), strict=True))

    batches = map_shared(run, batches_of(first, rows, len(answerers) + _REFERENCE_TEXTS), label)
    by_example = dict(pair for batch in batches for pair in batch)
    return [[by_example[n][at] for n in range(len(examples))] for at in range(len(answerers))]


@torch.no_grad()
def cross_entropy(
    system: System, text: TokenRows, dials: Sequence[Dial]
) -> dict[Dial, dict[str, float]]:
    """Nats and actions per token."""

    def run(group: Indices) -> list[tuple[float, float]]:
        openings = text[group].prompts()
        generations = [[system.ask(opening, dial, 0) for opening in openings] for dial in dials]
        batch = Batch(system.backbone, [each for own in generations for each in own])
        by_dial = score_references(batch, generations, text[group].answers())
        return [(float(losses.sum()), float(actions.sum())) for losses, actions in by_dial]

    tokens = int(text.answer_lengths.sum())
    sums = map_shared(run, text.by_length(batch_tokens(system.backbone)))
    totals = torch.tensor(sums, dtype=torch.float64).sum(0)
    return {
        dial: {"cross_entropy": loss / tokens, "mean_actions": actions / tokens, "tokens": tokens}
        for dial, (loss, actions) in zip(dials, totals.tolist(), strict=True)
    }


def _predict_batch(
    answerers: Sequence[Answerer],
    examples: Sequence[Example],
    rows: TokenRows,
    prefixes: PrefixCache,
) -> list[list[Prediction]]:
    prompts = rows.prompts()
    references = rows.answers()
    generations = [
        [_ask(*answerer, *pair) for pair in zip(examples, prompts, strict=True)]
        for answerer in answerers
    ]
    batch = Batch(answerers[0][0].backbone, [each for own in generations for each in own], prefixes)
    lengths = list(map(len, references))
    losses = [own.split(lengths) for own, _ in score_references(batch, generations, references)]
    batch.finish()
    return [
        [_prediction(system, *each) for each in zip(examples, own, own_losses, strict=True)]
        for (system, _), own, own_losses in zip(answerers, generations, losses, strict=True)
    ]


def _ask(system: System, dial: Dial, example: Example, prompt_ids: list[int]) -> Generation:
    # Plain text has no prompt, and so nothing to generate.
    return system.ask(prompt_ids, dial, None if example.prompt else 0, is_task=True)


def _prediction(
    system: System, example: Example, generation: Generation, losses: Tensor
) -> Prediction:
    loss = float(losses.mean())
    if not example.prompt:
        return Prediction(example.id, None, None, None, loss)
    written = generation.written
    text = system.decode([token.id for token in written])
    final = None if system.is_cut_thought(generation) else system.prompting.final_answer(text)
    return Prediction(
        example.id,
        text,
        final,
        system.prompting.reference(example, final),
        loss,
        tokens=len(written),
        actions=sum(token.actions for token in written),
        stop_actions=generation.tokens[-1].actions if generation.has_stopped else None,
        cut_short=not generation.has_stopped,
        loss_without_stop=float(losses[:-1].mean()) if len(losses) > 1 else None,
        probability=generation.probability,
    )
