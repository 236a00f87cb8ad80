"""What a token costs on a GPU, where the editor's plain equations run."""

import copy
from functools import partial

import torch

from prisme_hf.scoring.system import Dial

from . import Figures, Options, summary
from .subjects import BUDGET_4, CONTROLLER, backbone_for, require_actions, texts, with_editor
from .turns import BARE, Decoder, joined, take_turns, token_by_token

DIALS = {
    "budget 0": Dial("uniform", 0),
    "budget 1": Dial("uniform", 1),
    "the controller at two actions": CONTROLLER,
    "budget 4": BUDGET_4,
}
PROMPT_TOKENS = 40
TOKENS = 11


@torch.no_grad()
def measure(options: Options) -> Figures:
    backbone = backbone_for(options).requires_grad_(False)
    model = with_editor(backbone)
    figures = {}
    for rows in (1, 32):
        rounds = []
        for ids in texts(options.size(6, 1) * rows, PROMPT_TOKENS + TOKENS).split(rows):
            decoders = {name: Decoder(model, **dial.keywords()) for name, dial in DIALS.items()}
            decoders[BARE] = Decoder(backbone)
            for decoder in decoders.values():
                decoder.read(ids[:, :PROMPT_TOKENS])
            rounds.append(token_by_token(decoders, ids[None, :, PROMPT_TOKENS:]))
            for name, dial in DIALS.items():
                require_actions(torch.cat(decoders[name].actions), dial)
        seconds = joined(rounds)
        figures |= {
            f"{name}, batch {rows}": summary(seconds[name] / seconds[BARE]) for name in DIALS
        }
        figures[f"{BARE}'s milliseconds, batch {rows}"] = summary(1000 * seconds[BARE])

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
