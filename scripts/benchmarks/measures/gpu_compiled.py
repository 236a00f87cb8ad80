"""A token on a GPU, where transformers has compiled the backbone's step on both sides."""

import copy
from functools import partial

import torch

from . import Figures, Options, summary
from .gpu_decoding import PROMPT_TOKENS
from .subjects import BUDGET_4, backbone_for, texts, with_editor
from .turns import BARE, take_turns


@torch.no_grad()
def measure(options: Options) -> Figures:
    backbone = backbone_for(options)
    model = with_editor(backbone)
    figures = {}
    tokens = options.size(32, 3)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    prompt = texts(1, PROMPT_TOKENS)
    fast = copy.copy(model).set_fast_path()
    works = {
        BARE: partial(backbone.generate, prompt, cache_implementation="static", **lengths),
        "ours": partial(fast.generate, prompt, **BUDGET_4.keywords(), **lengths),
    }
    seconds = take_turns(works, options.size(10, 1), warm_ups=3)
    figures["budget 4, both compiled"] = summary(seconds["ours"] / seconds[BARE])
    figures[f"{BARE}'s milliseconds, compiled"] = summary(1000 * seconds[BARE] / tokens)
    return figures
