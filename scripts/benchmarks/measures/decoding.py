"""What a token costs on the stock path, after texts of several lengths."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from prisme_hf.scoring.system import Dial

from . import Figures, Options, summary
from .floor import floor_of
from .subjects import BUDGET_4, CONTROLLER, backbone_for, require_actions, texts, with_editor
from .turns import BARE, Decoder, joined, token_by_token


class Row(NamedTuple):
    dial: Dial
    targets: dict[int, float | None]  # by the text's length; it is timed at these alone
    is_shut: bool = False


ROWS = {
    "budget 0": Row(Dial("uniform", 0), {40: 1.03, 2000: 1.03}),
    "a shut gate": Row(CONTROLLER, {40: 1.03, 2000: 1.03}, is_shut=True),
    "the controller at two actions": Row(CONTROLLER, {40: 1.08, 256: None, 2000: None}),
    "budget 4": Row(BUDGET_4, {40: 1.10, 256: 1.15, 2000: 1.15}),
    "budget 8": Row(Dial("uniform", 8), {40: None}),
}
# By length: how many prompts are read, and how many continuations each one gets.
SAMPLES = {40: (24, 1), 256: (4, 3), 2000: (1, 20)}
TOKENS = 11  # of a continuation


@torch.no_grad()
def measure(options: Options) -> Figures:
    backbone = backbone_for(options).requires_grad_(False)
    models = {is_shut: with_editor(backbone, is_shut) for is_shut in (False, True)}
    figures = {}
    for length, samples in SAMPLES.items():
        rows = {name: row for name, row in ROWS.items() if length in row.targets}
        prompts, continuations = options.size(samples, (1, 1))
        # The timed tokens lie on both sides of `length`.
        start = options.size(length, length // 20 + TOKENS) - TOKENS // 2
        rounds = []
        for text in texts(prompts, start + continuations * TOKENS):
            decoders = {BARE: Decoder(backbone)}
            for name, row in rows.items():
                decoders[name] = Decoder(models[row.is_shut], **row.dial.keywords())
            _read_prompt(decoders, text[None, :start])
            rounds.append(token_by_token(decoders, text[start:].view(-1, 1, TOKENS)))
            for name, row in rows.items():
                require_actions(torch.cat(decoders[name].actions), row.dial, row.is_shut)
        seconds = joined(rounds)
        token = text[None, start : start + 1]
        for name, row in rows.items():
            floor = {}
            if row.dial.budget and not row.is_shut:  # or the editor has nothing to do
                floor = floor_of(decoders[name], decoders[BARE], token, np.median(seconds[BARE]))
            ratios = seconds[name] / seconds[BARE]
            figures[name, length] = summary(ratios, at_most=row.targets[length], **floor)
        figures[f"{BARE}'s milliseconds", length] = summary(1000 * seconds[BARE])
    return {f"{name}, after {length:,}": figure for (name, length), figure in figures.items()}


def _read_prompt(decoders: dict[str, Decoder], ids: Tensor) -> None:
    """Memory never depends on edits, so one model's cache serves all its budgets above 0."""
    readers: dict[tuple[object, bool], Decoder] = {}
    for decoder in decoders.values():
        first = readers.setdefault((decoder.model, bool(decoder.keywords.get("budget"))), decoder)
        if first is decoder:
            decoder.read(ids)
        else:
            decoder.cache = copy.deepcopy(first.cache)
            decoder.length = first.length
