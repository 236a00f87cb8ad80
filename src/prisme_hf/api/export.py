"""`prisme export`: an adapter and its backbone as ONNX files, which need no PyTorch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.chat import chat_prompt, dated, script_prompt
from ..data.examples import Example
from ..errors import PrismeError, unknown
from ..inference.loading import load_system
from ..inference.system import Dial, System
from ..model.backbone import context_length, decoder_of, head_weight_of
from ..model.features import inner_layers
from ..model.routers import ROUTERS
from ..runtime import editor as editors
from ..runtime.backbone import stored_decoder_graph
from ..runtime.backbone_graphs import logits_graph
from ..runtime.sessions import LEAST_POSITIONS, ROUTER_SETTINGS, arrays_of, reason_of
from ..runtime.weights import save_together, with_constants
from ..storage import replacing, write_json
from ..tasks.answers import AnswerSpace

_PROMPT = "\ue000"  # stands for a user's text in a template; no template has this character


@torch.no_grad()
def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    router: str | None = None,
    int8: bool = False,
) -> None:
    """Write a new folder, whole or not at all. Its editor thinks with one router, at any budget."""
    folder = Path(out)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise PrismeError(f"{folder} already exists; delete it, or choose another name")
    system = load_system(model, "float32")
    system.model.cpu()
    lm = system.backbone
    editor = system.editor
    if editor is None:
        raise PrismeError(f"{model} has no PRISME editor to export")
    head_weight = head_weight_of(lm)
    if not editors.is_traceable(editor, head_weight):
        raise PrismeError("only editors of format 3 and later can be exported; fit it again")
    dial = system.dial(router)
    if ROUTERS[dial.router] not in editors.ROUTERS:
        traced = [name for name, kind in ROUTERS.items() if kind in editors.ROUTERS]
        raise unknown("router for an export:", dial.router, traced)
    try:
        decoder = stored_decoder_graph(lm)
    except Exception as error:  # tracing runs through many libraries
        raise PrismeError(f"{type(lm).__name__} cannot be exported: {reason_of(error)}") from error

    graphs = editors.EditorGraphs(editor, head_weight)
    calibrated = {n: np.array(getattr(editor.settings, n), t) for n, t in ROUTER_SETTINGS.items()}
    think = graphs.graph(ROUTERS[dial.router])
    models = {
        "decoder": with_constants(decoder, arrays_of(decoder_of(lm)), int8),
        "head": with_constants(logits_graph(lm), arrays_of(lm), int8),
        "read": with_constants(graphs.graph(None), graphs.weights),
        "think": with_constants(think, graphs.weights | calibrated),
    }
    with replacing(folder) as scratch:
        scratch.mkdir()
        save_together(models, scratch)
        system.tokenizer.save_pretrained(scratch)
        system.prompting.save(scratch)
        write_json(scratch / "export.json", _manifest(system, dial))


def _manifest(system: System, dial: Dial) -> Mapping[str, Any]:
    """What a program needs beside the graphs, worked out so that it needs no template engine."""
    assert system.editor
    prompting = system.prompting
    asked = Example("", [{"role": "user", "content": _PROMPT}], "", "the prompt")
    if prompting.chat:
        asked = dated(system.tokenizer, asked, prompting.date) if prompting.date else asked
        template = chat_prompt(system.tokenizer, asked)
    else:
        template = script_prompt(asked) if prompting.script else _PROMPT + prompting.separator
    before, _, after = template.partition(_PROMPT)
    labels = AnswerSpace(system.tokenizer, prompting).listed if prompting.labels else {}
    return {
        **dial._asdict(),
        "before_prompt": before,
        "after_prompt": after,
        "strips_prompt": bool(prompting.separator),
        "adds_special_tokens": not prompting.chat,
        "stop_token_ids": prompting.stop_token_ids,
        "max_new_tokens": prompting.max_new_tokens,
        "context": context_length(system.backbone),
        "label_tokens": {" ".join(map(str, start)): tokens for start, tokens in labels.items()},
        "taps": [*inner_layers(system.backbone, system.editor.taps), -1],
        "memory_padding": LEAST_POSITIONS,
    }
