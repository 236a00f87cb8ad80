"""Greedy generation and answer loss, for many editors and dials on one backbone.

Memory never depends on edits, so the backbone's states depend on the text alone. It therefore
reads each prompt and reference once, and each generated text once however many dials wrote it.
"""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.examples import Example
from ..data.prompting import require_fit
from ..data.rows import Indices, TokenRows
from ..model.backbone import context_length, logits_of
from ..model.editor import Editor
from ..ranks import map_shared
from ..training.forcing import score_tokens, tokens_at_once
from .prediction import Prediction
from .system import Dial, System
from .texts import Texts

BATCH_TOKENS = 32_768  # of prompts and the longest answers, if every dial wrote another
# Many readers mostly agree. Room for each would leave batches too small to be worth a call.
_MOST_TEXTS = 24


class Reader(NamedTuple):
    """One way from the backbone's states to tokens."""

    editor: Editor | None
    dial: Dial


@dataclass
class _Generated:
    """One reader's answer to one prompt, as it grows."""

    text: int  # its row in the batch of distinct texts
    ids: list[int] = field(default_factory=list)
    actions: list[int] = field(default_factory=list)


def predict(
    system: System, examples: Sequence[Example], dials: Sequence[Dial], label: str = "scoring"
) -> dict[Dial, list[Prediction]]:
    """Every example once, in order, at every dial."""
    readers = [Reader(system.editor, dial) for dial in dials]
    return dict(zip(dials, predict_together(system, examples, readers, label), strict=True))


@torch.no_grad()
def predict_together(
    system: System, examples: Sequence[Example], readers: Sequence[Reader], label: str
) -> list[list[Prediction]]:
    """Each reader's predictions, on the backbone of `system`."""
    lm = system.backbone
    rows = system.prompting.encode(system.tokenizer, examples)
    require_fit(examples, rows.lengths.tolist(), context_length(lm))
    longest = rows.prompt_lengths + rows.answer_lengths.clip(min=system.prompting.max_new_tokens)
    size = tokens_at_once(lm)
    texts = min(max(2, len(readers)), _MOST_TEXTS)
    groups = replace(rows, lengths=longest).by_length(BATCH_TOKENS // texts)
    groups = [group[at : at + size] for group in groups for at in range(0, len(group), size)]

    def run(group: Indices) -> list[tuple[int, tuple[Prediction, ...]]]:
        by_reader = _predict_batch(system, [examples[n] for n in group], rows[group], readers)
        return list(zip(group.tolist(), zip(*by_reader, strict=True), strict=True))

    by_example = dict(pair for batch in map_shared(run, groups, label) for pair in batch)
    return [[by_example[n][at] for n in range(len(examples))] for at in range(len(readers))]


def _predict_batch(
    system: System, examples: Sequence[Example], rows: TokenRows, readers: Sequence[Reader]
) -> list[list[Prediction]]:
    lm = system.backbone
    prompts, answers = zip(*map(rows.halves, range(len(rows))), strict=True)
    texts = Texts(lm, {editor for editor, dial in readers if editor and dial.budget})
    texts.start(prompts)
    losses = _answer_losses(copy.copy(texts), answers, readers)
    # Plain text has no prompt, and so nothing to generate.
    generated = [
        {row: _Generated(row) for row, example in enumerate(examples) if example.prompt}
        for _ in readers
    ]
    limit = system.prompting.max_new_tokens
    if context := context_length(lm):
        limit = min(limit, context - int(rows.prompt_lengths.max()))
    _generate(texts, readers, [list(g.values()) for g in generated], limit, system)
    return [
        [_prediction(system, e, own.get(row), loss[row]) for row, e in enumerate(examples)]
        for own, loss in zip(generated, losses, strict=True)
    ]


def _answer_losses(
    texts: Texts, answers: Iterable[list[int]], readers: Sequence[Reader]
) -> list[Sequence[Tensor]]:
    """Each reader's loss on each token of each reference answer."""
    targets = pad_sequence([torch.tensor(answer) for answer in answers], True, -1).to(
        texts.lm.device
    )
    real = targets >= 0
    rows, places = real.nonzero().unbind(1)
    first = texts.hidden[:, -1:]  # the prompt's last token predicts the answer's first
    if targets.shape[1] > 1:
        texts.extend(targets[:, :-1].clamp(min=0), real[:, 1:])
    hidden = torch.cat([first, texts.hidden], 1)[rows, places]
    columns = texts.length - targets.shape[1] + places
    by_reader = []
    for editor, dial in readers:
        edited, _ = texts.edited(editor, dial, rows, columns, hidden)
        losses, _ = score_tokens(texts.lm, edited, targets[real])
        by_reader.append(losses.cpu().split(real.sum(1).tolist()))
    return by_reader


def _generate(
    texts: Texts,
    readers: Sequence[Reader],
    unfinished: list[list[_Generated]],
    limit: int,
    system: System,
) -> None:
    """Grow each reader's answers until they stop. Answers that agree so far share one text."""
    stops = system.prompting.stop_token_ids
    for step in range(1, limit + 1):
        for reader, answers in zip(readers, unfinished, strict=True):
            if answers:
                _add_tokens(texts, reader, answers)
        unfinished = [[a for a in answers if a.ids[-1] not in stops] for answers in unfinished]
        going = [answer for answers in unfinished for answer in answers]
        if not going or step == limit:
            return
        continuations = sorted({(answer.text, answer.ids[-1]) for answer in going})
        row_of = {continuation: row for row, continuation in enumerate(continuations)}
        for answer in going:
            answer.text = row_of[answer.text, answer.ids[-1]]
        parents, tokens = torch.tensor(continuations, device=texts.lm.device).unbind(1)
        texts.select(parents)
        texts.extend(tokens[:, None])


def _add_tokens(texts: Texts, reader: Reader, answers: Sequence[_Generated]) -> None:
    rows = torch.tensor([answer.text for answer in answers], device=texts.lm.device)
    columns = torch.full_like(rows, texts.length - 1)
    edited, actions = texts.edited(*reader, rows, columns, texts.hidden[rows, -1])
    tokens = logits_of(texts.lm, edited).argmax(-1)
    for answer, token, count in zip(answers, tokens.tolist(), actions.tolist(), strict=True):
        answer.ids.append(token)
        answer.actions.append(count)


def _prediction(
    system: System, example: Example, generated: _Generated | None, losses: Tensor
) -> Prediction:
    loss = float(losses.mean())
    if generated is None:
        return Prediction(example.id, None, None, None, loss)
    prompting = system.prompting
    stopped = generated.ids[-1] in prompting.stop_token_ids
    count = len(generated.ids) - stopped
    text = system.tokenizer.decode(generated.ids[:count])
    final = prompting.final_answer(text)
    return Prediction(
        example.id,
        text,
        final,
        prompting.reference(example, final),
        loss,
        tokens=count,
        actions=sum(generated.actions[:count]),
        stop_actions=generated.actions[-1] if stopped else None,
        cut_short=not stopped,
        loss_without_stop=float(losses[:-1].mean()) if len(losses) > 1 else None,
    )
