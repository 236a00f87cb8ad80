"""Reading a prompt, in which the editor notes every token and the last one thinks."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import torch

from . import Figures, Options, summary
from .subjects import BUDGET_4, backbone_for, require_actions, texts, with_editor
from .turns import BARE, Decoder, take_turns


@torch.no_grad()
def measure(options: Options) -> Figures:
    length, turns = options.size((512, 80), (32, 2))
    backbone = backbone_for(options)
    actions = []

    def reading(model: Any, **dial: Any) -> Callable[[], None]:
        prompts = cycle(texts(turns, length).split(1))

        def read() -> None:
            decoder = Decoder(model, **dial)
            decoder.read(next(prompts))
            actions.extend(decoder.actions)

        return read

    ours = reading(with_editor(backbone), **BUDGET_4.keywords())
    seconds = take_turns({BARE: reading(backbone), "ours": ours}, turns)
    require_actions(torch.cat(actions), BUDGET_4)
    ratios = seconds["ours"] / seconds[BARE]
    return {f"budget 4, after a prompt of {length}": summary(ratios, at_most=1.05)}
