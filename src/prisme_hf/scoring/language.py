"""Teacher-forced loss on known text: reference answers, and held-out text at every dial."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.rows import Indices, TokenRows
from ..ranks import map_shared
from ..training.forcing import batch_tokens, score_tokens
from .system import Dial, System
from .texts import Texts, Thinking


def forced_losses(
    texts: Texts, hidden: Tensor, answers: Sequence[list[int]], thinkings: Sequence[Thinking]
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each way of thinking, the loss and the actions of every token of every answer.

    `texts` hold the prompts, and `hidden` their last states. The answers are read only once.
    """
    targets = pad_sequence([torch.tensor(answer) for answer in answers], True, -1).to(hidden.device)
    real = targets >= 0
    states = hidden[:, None]  # the prompt's last token predicts the answer's first
    if targets.shape[1] > 1:
        states = torch.cat([states, texts.extend(targets[:, :-1].where(real[:, 1:], -1))], 1)
    rows, places = real.nonzero().unbind(1)
    for thinking in thinkings:
        edited, actions = texts.think(thinking, rows, places - targets.shape[1], states[real])
        losses, _ = score_tokens(texts.lm, edited, targets[real])
        yield losses.cpu(), actions


@torch.no_grad()
def cross_entropy(
    system: System, text: TokenRows, dials: Sequence[Dial]
) -> dict[Dial, dict[str, float]]:
    """Nats and actions per token."""
    thinkings = [system.thinking(dial) for dial in dials]
    editors = {thinking.editor for thinking in thinkings if thinking.editor}

    def run(group: Indices) -> list[tuple[float, float]]:
        openings, scored = zip(*map(text.halves, group.tolist()), strict=True)
        texts = Texts(system.backbone)
        hidden = texts.start(openings, [editors] * len(group))[:, -1]
        by_dial = forced_losses(texts, hidden, scored, thinkings)
        return [(float(losses.sum()), float(actions.sum())) for losses, actions in by_dial]

    tokens = int(text.answer_lengths.sum())
    sums = map_shared(run, text.by_length(batch_tokens(system.backbone)))
    totals = torch.tensor(sums, dtype=torch.float64).sum(0)
    return {
        dial: {"cross_entropy": loss / tokens, "mean_actions": actions / tokens, "tokens": tokens}
        for dial, (loss, actions) in zip(dials, totals.tolist(), strict=True)
    }
