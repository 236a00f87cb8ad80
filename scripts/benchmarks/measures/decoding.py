"""What a token costs on the stock path, after texts of several lengths."""

from functools import partial

import torch

from prisme_hf.inference.system import Dial, System
from prisme_hf.model.cache import EditorCache, Tokens
from prisme_hf.model.routers import Router

from . import Figures, Options, pretrained, summary
from .subjects import BUDGET_4, CONTROLLER, require_actions
from .turns import BARE, Decoder, take_turns, token_by_token

# By the text's length: a row's label, its dial, and whether every token is marked.
ROWS = {
    40: [
        ("budget 0", Dial("uniform", 0), True),
        ("the controller at two actions", CONTROLLER, True),
        ("budget 4", BUDGET_4, True),
    ],
    1000: [
        ("budget 4 with 32 marks", BUDGET_4, False),
        ("budget 4 with every token marked", BUDGET_4, True),
    ],
}
TOKENS = 11  # of a continuation


@torch.no_grad()
def measure(options: Options) -> Figures:
    backbone = pretrained.backbone(options)
    systems = {marks_all: pretrained.system_on(backbone, marks_all) for marks_all in (False, True)}
    figures = {}
    for length, rows in ROWS.items():
        start = length - TOKENS // 2  # the timed tokens lie on both sides of `length`
        (text,) = pretrained.prose(1, start + options.size(6, 1) * TOKENS)
        decoders = {BARE: Decoder(backbone)}
        for name, dial, marks_all in rows:
            decoders[name] = Decoder(systems[marks_all].model, **dial.keywords())
        for decoder in decoders.values():
            decoder.read(text[None, :start])
        seconds = token_by_token(decoders, text[start:].view(-1, 1, TOKENS))
        for name, dial, _ in rows:
            require_actions(torch.cat(decoders[name].actions), dial)
            ratios = seconds[name] / seconds[BARE]
            figures[f"{name}, after {length:,}"] = summary(ratios)
        figures[f"{BARE}'s milliseconds, after {length:,}"] = summary(1000 * seconds[BARE])
    return figures | _editor_alone(systems[False], options)


def _editor_alone(system: System, options: Options) -> Figures:
    """Reading a token and four actions, with random states in place of the backbone's."""
    editor = system.editor
    head_weight = system.backbone.get_output_embeddings().weight

    def step(cache: EditorCache, token: Tokens) -> None:
        cache.step(editor, head_weight, token)
        cache.think(token.features[:, :, -1], Router(editor, None), 4)

    works = {}
    for length in (256, 8000):
        ids = pretrained.prose(1, length)
        features = torch.randn(1, length, editor.taps, head_weight.shape[1])
        cache = EditorCache()
        cache.remember(editor, head_weight, Tokens(ids, features))
        works[str(length)] = partial(step, cache, Tokens(ids[:, -1:], features[:, -1:]))
    short, long = take_turns(works, options.size(60, 6)).values()
    label = "the editor alone with 32 marks"
    return {
        f"{label}, after 8,000 over after 256": summary(long / short),
        f"{label}, milliseconds after 256": summary(1000 * short),
    }
