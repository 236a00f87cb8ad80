"""Ordinary text that a backbone writes itself, so that nobody has to supply a corpus."""

import time
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ..model.backbone import context_length
from ..model.versions import CACHE
from ..storage import FORMAT, replacing
from .rows import TokenRows

ROWS = 80
HELD_OUT_ROWS = 24  # of these, for the report
LENGTH = 40  # tokens
_FIRST_TOKEN_TEMPERATURE = 1.5  # for a spread of topics and kinds of text


@torch.no_grad()
def write_ordinary_text(
    path: Path, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> None:
    """Plain samples of the model's own distribution, from the start of a document."""
    first = next(t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id, 0) if t is not None)
    started = time.monotonic()
    started_on_cores = time.process_time()
    ids = torch.full((ROWS, 1), first)
    cache = {CACHE: DynamicCache(config=lm.config)}
    generator = torch.Generator().manual_seed(0)
    for place in range(min(LENGTH, context_length(lm) or LENGTH)):
        logits = lm(input_ids=ids[:, -1:].to(lm.device), use_cache=True, **cache).logits
        scaled = logits[:, -1].float().cpu() / (1 if place else _FIRST_TOKEN_TEMPERATURE)
        below = scaled.softmax(-1).cumsum(-1)[:, :-1].contiguous()  # multinomial is far slower
        ids = torch.cat(
            [ids, torch.searchsorted(below, torch.rand(ROWS, 1, generator=generator))], 1
        )
    metadata = {
        "prisme_format": str(FORMAT),
        "seconds": str(time.monotonic() - started),
        "core_seconds": str(time.process_time() - started_on_cores),
    }
    with replacing(path) as scratch:
        save_file({"ids": ids[:, 1:].int().contiguous().numpy()}, scratch, metadata)


def cost_of_writing(path: Path) -> dict[str, float]:
    with safe_open(path, "np") as stored:
        return {key: float(stored.metadata()[key]) for key in ("seconds", "core_seconds")}


def read_ordinary_text(path: Path, held_out: bool) -> TokenRows:
    ids = load_file(path)["ids"]
    part = ids[:HELD_OUT_ROWS] if held_out else ids[HELD_OUT_ROWS:]
    return TokenRows.from_pairs([([], row) for row in part.tolist()])
