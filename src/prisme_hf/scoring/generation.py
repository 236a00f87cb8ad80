"""Greedy answers, and the teacher-forced loss of known text, for many editors and dials."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.examples import Example
from ..data.prompting import require_within_context
from ..data.rows import Indices, TokenRows
from ..model.backbone import context_length
from ..ranks import map_shared
from ..training.forcing import batch_tokens, score_tokens, tokens_at_once
from .decoding import Generation
from .engine import Batch
from .prediction import Prediction
from .system import Dial, System

BATCH_TOKENS = 32_768  # of prompts and the longest answers, if every dial wrote another
# Many dials mostly agree. Room for each would leave batches too small to be worth a call.
_MOST_TEXTS = 24

Answerer = tuple[System, Dial]


def batches_of(system: System, rows: TokenRows, answerers: int = 1) -> list[Indices]:
    """All rows, in groups of similar length whose answers fit in memory."""
    longest = rows.prompt_lengths + rows.answer_lengths.clip(min=system.prompting.max_new_tokens)
    texts = min(max(2, answerers), _MOST_TEXTS)
    groups = replace(rows, lengths=longest).by_length(BATCH_TOKENS // texts)
    size = tokens_at_once(system.backbone)
    return [group[at : at + size] for group in groups for at in range(0, len(group), size)]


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

    def run(group: Indices) -> list[tuple[int, tuple[Prediction, ...]]]:
        by_answerer = _predict_batch(answerers, [examples[n] for n in group], rows[group])
        return list(zip(group.tolist(), zip(*by_answerer, strict=True), strict=True))

    batches = map_shared(run, batches_of(first, rows, len(answerers)), label)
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
        by_dial = _forced(batch, generations, text[group].answers())
        return [(float(losses.sum()), float(actions.sum())) for losses, actions in by_dial]

    tokens = int(text.answer_lengths.sum())
    sums = map_shared(run, text.by_length(batch_tokens(system.backbone)))
    totals = torch.tensor(sums, dtype=torch.float64).sum(0)
    return {
        dial: {"cross_entropy": loss / tokens, "mean_actions": actions / tokens, "tokens": tokens}
        for dial, (loss, actions) in zip(dials, totals.tolist(), strict=True)
    }


def _predict_batch(
    answerers: Sequence[Answerer], examples: Sequence[Example], rows: TokenRows
) -> list[list[Prediction]]:
    prompts = rows.prompts()
    references = rows.answers()
    generations = [
        [_ask(*answerer, *pair) for pair in zip(examples, prompts, strict=True)]
        for answerer in answerers
    ]
    batch = Batch(answerers[0][0].backbone, [each for own in generations for each in own])
    lengths = list(map(len, references))
    losses = [own.split(lengths) for own, _ in _forced(batch, generations, references)]
    batch.finish()
    return [
        [_prediction(system, *each) for each in zip(examples, own, own_losses, strict=True)]
        for (system, _), own, own_losses in zip(answerers, generations, losses, strict=True)
    ]


def _ask(system: System, dial: Dial, example: Example, prompt_ids: list[int]) -> Generation:
    # Plain text has no prompt, and so nothing to generate.
    generation = system.ask(prompt_ids, dial, None if example.prompt else 0)
    # Budget 0 stands for the frozen model here, which is held to the labels as every rival is.
    return generation if dial.budget else replace(generation, gate=None)


def _forced(
    batch: Batch, generations: Sequence[list[Generation]], answers: Sequence[list[int]]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each answerer, the loss and the actions of every token of every answer.

    The batch has just begun, and stays as it is. The backbone reads the answers only once.
    """
    thinkings = [own[0].thinking for own in generations]
    editors = {thinking.editor for thinking in thinkings if thinking.editor}
    prompts = [batch.rows[generation] for generation in generations[0]]
    texts = copy.copy(batch.texts)
    texts.select(prompts, [editors] * len(prompts))
    # The prompt's last token predicts the answer's first.
    states = batch.hidden[prompts].view(len(prompts), 1, -1)
    targets = pad_sequence([torch.tensor(answer) for answer in answers], True, -1).to(states.device)
    real = targets >= 0
    if targets.shape[1] > 1:
        states = torch.cat([states, texts.extend(targets[:, :-1].where(real[:, 1:], -1))], 1)
    rows, places = real.nonzero().unbind(1)
    for thinking in thinkings:
        edited, actions = texts.think(thinking, rows, places - targets.shape[1], states[real])
        losses, _ = score_tokens(texts.lm, edited, targets[real])
        yield losses.cpu(), actions


def _prediction(
    system: System, example: Example, generation: Generation, losses: Tensor
) -> Prediction:
    loss = float(losses.mean())
    if not example.prompt:
        return Prediction(example.id, None, None, None, loss)
    written = generation.written
    text = system.decode([token.id for token in written])
    final = system.prompting.final_answer(text)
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
