"""Text that an editor must leave alone. The backbone writes it, so nobody need supply a corpus."""

import time
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from ..model.backbone import context_length
from ..model.versions import CACHE
from ..products import quick_products
from ..storage import FORMAT, replacing
from .prompting import Prompting
from .rows import TokenRows

REQUESTS = "requests.txt"  # model-written; the gate trains against them
ROWS = 80
HELD_OUT_ROWS = 24  # of these, for the report
LENGTH = 40  # tokens
_FIRST_TOKEN_TEMPERATURE = 1.5  # for a spread of topics and kinds of text
_ANSWER_TOKENS = 12
# A model that is no chat model meets other requests in forms such as these.
_PLAIN_FORMS = ("{}", "Question: {}\nAnswer:", "{}\nAnswer:", "Q: {}\nA:")


@torch.no_grad()
@quick_products()
def write_ordinary_text(
    path: Path, lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompting: Prompting
) -> None:
    """Samples of the model's own text, and its answers to other requests in the task's form."""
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
    requests = _answered_requests(lm, tokenizer, prompting)
    metadata = {
        "prisme_format": str(FORMAT),
        "seconds": str(time.monotonic() - started),
        "core_seconds": str(time.process_time() - started_on_cores),
    }
    with replacing(path) as scratch:
        arrays = {"ids": ids[:, 1:].int().contiguous().numpy()}
        save_file(
            arrays | {f"requests.{k}": v for k, v in vars(requests).items()}, scratch, metadata
        )


def packaged_lines(file: str) -> list[str]:
    """A list of texts, in which a line break is written as in Python."""
    lines = files(__package__).joinpath(file).read_text("utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in lines]


def request_prompts(
    requests: Sequence[str],
    lm: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompting: Prompting,
    answer_tokens: int,
) -> list[list[int]]:
    """Asked in the task's form, with room for answers."""
    if not (prompting.chat or prompting.script or prompting.separator):
        requests = [form.format(text) for form, text in zip(cycle(_PLAIN_FORMS), requests)]
    room = (context_length(lm) or 10**9) - answer_tokens
    return [ids[-max(1, room) :] for ids in prompting.encode_prompts(tokenizer, requests)]


def _answered_requests(
    lm: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompting: Prompting
) -> TokenRows:
    requests = packaged_lines(REQUESTS)
    prompts = request_prompts(requests, lm, tokenizer, prompting, _ANSWER_TOKENS)
    ids = pad_sequence(list(map(torch.tensor, prompts)), True, -1, "left").to(lm.device)
    mask = (ids >= 0).long()
    cache = {CACHE: DynamicCache(config=lm.config)}
    answers = []
    for _ in range(_ANSWER_TOKENS):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": mask, "position_ids": positions}
        ids = lm(**inputs, **cache, use_cache=True, logits_to_keep=1).logits[:, -1:].argmax(-1)
        mask = F.pad(mask, (0, 1), value=1)
        answers.append(ids)
    return TokenRows.from_pairs(list(zip(prompts, torch.cat(answers, 1).tolist(), strict=True)))


def cost_of_writing(path: Path) -> dict[str, float]:
    with safe_open(path, "np") as stored:
        return {key: float(stored.metadata()[key]) for key in ("seconds", "core_seconds")}


def read_ordinary_text(path: Path, held_out: bool) -> TokenRows:
    ids = load_file(path)["ids"]
    part = ids[:HELD_OUT_ROWS] if held_out else ids[HELD_OUT_ROWS:]
    return TokenRows.from_pairs([([], row) for row in part.tolist()])


def read_requests(path: Path) -> TokenRows | None:
    """None for a run that began before requests were written."""
    arrays = {
        key.removeprefix("requests."): v for key, v in load_file(path).items() if key != "ids"
    }
    return TokenRows(**arrays) if arrays else None
