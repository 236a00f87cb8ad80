"""The models and the text that are timed: the 103M shape on random weights, reading real prose."""

from functools import cache
from pathlib import Path

import torch
from harness import SHAPE_103M, random_backbone
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prisme_hf import PrismeForCausalLM
from prisme_hf.data.tokenizer import train_tokenizer
from prisme_hf.evaluation.latency import SCRIPTED_ACTIONS, script_controller
from prisme_hf.inference.system import Dial
from prisme_hf.ranks import world

from . import Options

CONTROLLER = Dial("value", 8)
BUDGET_4 = Dial("uniform", 4)

_EDITOR = {"width": 248, "controller_size": 64}  # as in configs/pilot-103m.yaml
_TINY = {"hidden_size": 96, "num_hidden_layers": 2, "intermediate_size": 128}


def backbone_for(options: Options, **changes: int) -> PreTrainedModel:
    return random_backbone(**options.size({}, _TINY) | changes)


def with_editor(backbone: PreTrainedModel) -> PrismeForCausalLM:
    model = PrismeForCausalLM.from_backbone(backbone, tokenizer=prose_tokenizer(), **_EDITOR)
    script_controller(model.editor.controller)
    model.editor.relevance.bias.data.fill_(1000)
    return model


def require_actions(taken: Tensor, dial: Dial) -> None:
    """An editor that did less than its row says would look fast."""
    wanted = SCRIPTED_ACTIONS if dial == CONTROLLER else dial.budget
    if (taken != wanted).any():
        raise SystemExit(f"{dial} took {taken.unique().tolist()} actions, and not {wanted}")


def texts(count: int, length: int) -> Tensor:
    """[count, length]. The editor's work may depend on how words repeat, so these are real."""
    ids = _prose()[1]
    return ids[: len(ids) // count * count].view(count, -1)[:, :length].to(world().device)


def manual() -> list[str]:
    """Its paragraphs."""
    pages = sorted((Path(__file__).parents[3] / "docs").glob("*.md"))
    return [part for page in pages for part in page.read_text("utf-8").split("\n\n")]


def prose_tokenizer() -> PreTrainedTokenizerBase:
    return _prose()[0]


@cache
def _prose() -> tuple[PreTrainedTokenizerBase, Tensor]:
    """This manual, which needs no download, and a tokenizer trained on it."""
    paragraphs = manual()
    tokenizer = train_tokenizer(paragraphs, SHAPE_103M["vocab_size"])
    return tokenizer, torch.tensor([i for ids in tokenizer(paragraphs).input_ids for i in ids])
