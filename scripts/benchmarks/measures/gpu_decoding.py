"""What a token costs on a GPU, where the editor's plain equations run."""

import torch

from prisme_hf.inference.system import Dial

from . import Figures, Options, summary
from .subjects import BUDGET_4, CONTROLLER, backbone_for, require_actions, texts, with_editor
from .turns import BARE, Decoder, joined, token_by_token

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
    return figures
