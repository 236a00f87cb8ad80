"""A forward pass in which every position is scored, as in lm-eval and `Trainer`."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from . import Figures, Options, summary
from .subjects import BUDGET_4, backbone_for, require_actions, texts, with_editor
from .turns import BARE, take_turns

TURNS = 8  # each takes seconds


@torch.no_grad()
def measure(options: Options) -> Figures:
    length = options.size(4096, 32)
    backbone = backbone_for(options)
    models = {is_shut: with_editor(backbone, is_shut) for is_shut in (False, True)}

    def score(is_shut: bool, ids: Tensor) -> None:
        output = models[is_shut](ids, use_cache=False, **BUDGET_4.keywords())
        require_actions(output.actions_taken, BUDGET_4, is_shut)

    text = texts(1, length)
    for is_shut in models:
        score(is_shut, text[:, :64])  # to warm up
    works = {BARE: partial(backbone, text, use_cache=False), "shut": partial(score, True, text)}
    seconds = take_turns(works, TURNS, warm_ups=0)
    (thinking,) = take_turns({"open": partial(score, False, text)}, 1, warm_ups=0).values()
    label = f"budget 4, over {length:,} tokens"
    return {
        f"{label}, gate shut": summary(seconds["shut"] / seconds[BARE], at_most=1.10),
        f"{label}, gate open (one turn)": summary(thinking / np.median(seconds[BARE])),
    }
