"""Cross-entropy on held-out text, at every setting of the dial."""

from collections.abc import Sequence
from functools import partial

import torch

from ..data.rows import Indices, TokenRows
from ..model.backbone import logits_of
from ..model.routers import router_class
from ..ranks import map_shared
from ..training.forcing import batch_tokens, memorise, read_features, score_tokens
from .system import Dial, System


@torch.no_grad()
def cross_entropy(
    system: System, text: TokenRows, dials: Sequence[Dial]
) -> dict[Dial, dict[str, float]]:
    """Nats and actions per token."""
    lm = system.backbone

    def run(group: Indices) -> list[tuple[float, float]]:
        batch = text.batch(group).to(lm.device)
        rows, columns = batch.scored.nonzero().unbind(1)
        editor = system.editor
        features = read_features(lm, batch, editor.taps if editor else 1)
        memory = memorise(lm, editor, batch, features) if editor else None
        sums = []
        for dial in dials:
            states = features[rows, columns, -1]
            actions = torch.zeros(())
            if editor and memory:
                router = router_class(dial.router)(editor, partial(logits_of, lm))
                states, actions = editor.think(memory, rows, columns, states, router, dial.budget)
            losses, _ = score_tokens(lm, states, batch.targets[rows, columns])
            sums.append((float(losses.sum()), float(actions.sum())))
        return sums

    tokens = int(text.answer_lengths.sum())
    totals = torch.tensor(
        map_shared(run, text.by_length(batch_tokens(lm))), dtype=torch.float64
    ).sum(0)
    return {
        dial: {"cross_entropy": loss / tokens, "mean_actions": actions / tokens, "tokens": tokens}
        for dial, (loss, actions) in zip(dials, totals.tolist(), strict=True)
    }
