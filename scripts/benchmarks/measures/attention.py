"""The backbone with our attention for CPUs, over the same with PyTorch's."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from prisme_hf.cpu_attention import quick_pass
from prisme_hf.model.backbone import decoder_of
from prisme_hf.model.versions import CACHE
from prisme_hf.products import quick_products

from . import Figures, Options, pretrained, summary
from .turns import take_turns

LAYERS = 6  # all are alike


@torch.no_grad()
def measure(options: Options) -> Figures:
    figures = {}
    prompt_length, text_length = options.size((600, 1700), (40, 40))
    prompt = pretrained.prose(1, prompt_length)
    for dtype in ("float32", "bfloat16"):
        lm = pretrained.backbone(options, LAYERS).to(getattr(torch, dtype))
        read = partial(decoder_of(lm), input_ids=prompt, use_cache=False)
        figures[f"a prompt of {prompt_length} tokens, in {dtype}"] = _ratio(lm, prompt, read)

    cache = decoder_of(lm)(input_ids=pretrained.prose(1, text_length), use_cache=True)[CACHE]
    step = partial(decoder_of(lm), input_ids=prompt[:, :1], **{CACHE: cache})
    return figures | {f"a token after {text_length:,}, in {dtype}": _ratio(lm, prompt[:, :1], step)}


def _ratio(lm: PreTrainedModel, ids: Tensor, work: Callable[[], object]) -> dict[str, float]:
    def within(context: Callable[[], AbstractContextManager[None]]) -> None:
        with context():
            work()

    contexts = {"ours": partial(quick_pass, lm, ids), "its": partial(quick_products, ids.numel())}
    ours, its = take_turns({name: partial(within, c) for name, c in contexts.items()}, 12).values()
    return summary(ours / its)
