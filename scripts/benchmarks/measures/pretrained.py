"""SmolLM2-135M with a new editor of the default size, which the measures on a CPU time."""

from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prisme_hf import PrismeForCausalLM
from prisme_hf.data.prompting import Prompting
from prisme_hf.evaluation.latency import script_controller
from prisme_hf.inference.decoding import Generation
from prisme_hf.inference.loading import load_lm, load_tokenizer
from prisme_hf.inference.system import System

from . import Options
from .subjects import manual

MODEL = "HuggingFaceTB/SmolLM2-135M"


@cache
def tokenizer() -> PreTrainedTokenizerBase:
    return load_tokenizer(MODEL)


def backbone(options: Options, layers: int | None = None) -> PreTrainedModel:
    """Whole, or with only its first `layers`."""
    lm = load_lm(MODEL).requires_grad_(False)
    if layers := options.size(layers, 2):
        lm.config.num_hidden_layers = layers
        del lm.model.layers[layers:]
    return lm


def system_on(lm: PreTrainedModel, marks_all: bool = True) -> System:
    """Its gate is open, its controller stops after two actions, and no token ends an answer.

    An untrained editor marks every token of a text, which costs the most. Without `marks_all` it
    marks only the last 32, as one does that has found the rest to be of no use.
    """
    model = PrismeForCausalLM.from_backbone(lm, tokenizer=tokenizer(), router="value", budget=8)
    script_controller(model.editor.controller)
    model.editor.relevance.bias.data.fill_(1000)
    if not marks_all:
        model.editor.expect_prose()
        model.editor.marks.salience.ignore_text()
    return System(model, tokenizer(), Prompting(stop_token_ids=(len(tokenizer()) - 1,)))


def prose(count: int, length: int) -> Tensor:
    """[count, length] tokens of the manual. They may overlap, but no two open alike."""
    ids = torch.tensor(tokenizer()("\n\n".join(manual()), verbose=False).input_ids)
    starts = torch.linspace(0, len(ids) - length, count).long()
    return ids[starts[:, None] + torch.arange(length)]


def actions_of(generation: Generation) -> Tensor:
    return torch.tensor([token.actions for token in generation.tokens])
