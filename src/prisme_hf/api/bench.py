"""`prisme bench`: which systems are timed against which, for a config, a checkpoint or a run."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from ..config.loading import CONFIG, load_config
from ..config.study import StudyConfig
from ..errors import PrismeError
from ..evaluation.latency import Contender, time_bulk, time_decoding
from ..inference.loading import holds_weights, load_lm, load_system
from ..inference.system import NO_DIAL
from ..methods.registry import BACKBONE, SUBJECT, check_systems, spec_of
from ..methods.sizing import llama_config
from ..model.backbone import context_length, text_config
from ..model.settings import MAX_BUDGET
from ..ranks import world
from ..runs.folder import Run
from ..runs.latency import contenders_of, described, prompts_of
from ..runtime.backbone import fast_backbone, has_graphs
from ..suite.generate import generate_split
from ..suite.splits import SuiteSpec

RANDOM_PROMPT_TOKENS = 40


class _Workload(NamedTuple):
    contenders: list[Contender]  # the backbone first
    prompts: list[list[int]]
    stops: tuple[int, ...] = ()  # none for random weights


def bench(
    source: str,
    overrides: Sequence[str] = (),
    *,
    items: int = 20,
    tokens: int = 8,
    prefill_tokens: int = 512,
    repeats: int = 5,
    fast: bool = False,
    prompts: Sequence[str] = (),
) -> dict[str, Any]:
    """A folder is timed on real prompts, and a config on random weights of its size."""
    folder = Path(source)
    if (folder / CONFIG).is_file() and not holds_weights(folder):
        run = Run.open(folder)
        stops = run.inputs.prompting.stop_token_ids
        stock, ids = contenders_of(run, run.config.seeds[0]), prompts_of(run, items)
    elif folder.is_dir():
        stock, ids, stops = _of_model(folder, prompts or _suite_prompts(items))
    else:
        stock, ids, stops = _of_config(load_config(source, overrides), items)
    has_fast_path = fast and world().device.type == "cpu"  # a GPU's is not timed from a warm cache
    rows = time_decoding(stock + (on_fast_path(stock) if has_fast_path else []), ids, tokens, stops)
    prefill_tokens = min(prefill_tokens, context_length(stock[0].model) or prefill_tokens)
    ends = [
        n
        for n, c in enumerate(stock)
        if c.dial.budget in (0, MAX_BUDGET) and c.dial.router in ("none", "uniform", "value")
    ]
    if repeats:
        bulk = time_bulk([stock[n] for n in ends], ids, prefill_tokens, tokens, repeats)
        for number, figures in zip(ends, bulk, strict=True):
            rows[number] |= figures
    weights = "trained" if stops else "random"
    return described(rows) | {"prefill_tokens": prefill_tokens, "weights": weights}


def _of_model(folder: Path, prompts: Sequence[str]) -> _Workload:
    system = load_system(folder)
    if not system.thinks:
        raise PrismeError(f"{folder} has no PRISME editor to time")
    contenders = [Contender(BACKBONE, NO_DIAL, "stock", system.backbone)]
    for dial in spec_of(SUBJECT).dials(StudyConfig()):
        contenders.append(Contender(SUBJECT, dial, "stock", system.model))
    ids = system.prompting.encode_prompts(system.tokenizer, prompts)
    return _Workload(contenders, ids, system.prompting.stop_token_ids)


def _suite_prompts(count: int) -> list[str]:
    small = SuiteSpec(train_items=1, calibration_items=1, regime_items=count)
    return [item["prompt"] for item in generate_split(small, "dev_iid").items]


def _of_config(config: StudyConfig, items: int) -> _Workload:
    check_systems(config)
    torch.manual_seed(0)
    if config.backbone.pretrained:
        backbone = load_lm(config.backbone.pretrained, config.backbone.dtype)
    else:
        backbone = AutoModelForCausalLM.from_config(llama_config(config)).to(world().device).eval()
    contenders = [Contender(BACKBONE, NO_DIAL, "stock", backbone)]
    for spec in map(spec_of, config.systems):
        if model := spec.for_timing(config, backbone):
            contenders += [Contender(spec.name, d, "stock", model) for d in spec.dials(config)]
    shape = (items, RANDOM_PROMPT_TOKENS)
    ids = np.random.default_rng(0).integers(text_config(backbone).vocab_size, size=shape)
    return _Workload(contenders, ids.tolist())


def on_fast_path(stock: Sequence[Contender]) -> list[Contender]:
    """The backbone and PRISME alone, since each other shape would be traced anew."""
    if not has_graphs(backbone := fast_backbone(stock[0].model)):
        return []
    ours = [c for c in stock if c.system == SUBJECT and c.dial.router in ("uniform", "value")]
    models = {model: copy.copy(model).set_fast_path() for model in {c.model for c in ours}}
    return [
        replace(stock[0], path="fast", model=backbone),
        *(replace(contender, path="fast", model=models[contender.model]) for contender in ours),
    ]
