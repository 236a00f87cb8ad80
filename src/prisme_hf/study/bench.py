"""`prisme bench`: which systems are timed against which, for a config, a checkpoint or a run."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ..data.suite.generate import generate_split
from ..data.suite.splits import SuiteSpec
from ..errors import PrismeError
from ..evaluation.latency import Contender, time_bulk, time_decoding
from ..evaluation.system import NO_DIAL, Dial, load_lm, load_system
from ..model import PrismeForCausalLM
from ..model.backbone import context_length
from ..model.compiling import Compiled
from ..model.fast import fast_backbone
from ..model.settings import MAX_BUDGET
from ..ranks import world
from .config import EDITORS, StudyConfig, load_config
from .folder import CONFIG, Run
from .inputs import Inputs
from .saving import environment
from .score import dials_of, open_system
from .systems import decoder_config, new_editor

RANDOM_PROMPT_TOKENS = 40
SCRIPTED_ACTIONS = 2
Entries = Mapping[str, tuple[PreTrainedModel, Sequence[Dial]]]  # the backbone first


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
    stops: tuple[int, ...] = ()
    if (folder / CONFIG).is_file():
        inputs = Inputs(Run.open(folder))
        entries, ids = _of_run(inputs), _run_prompts(inputs, items)
        stops = inputs.prompting.stop_token_ids
    elif folder.is_dir():
        system = load_system(folder)
        if not system.thinks:
            raise PrismeError(f"{source} has no PRISME editor to time")
        dials = dials_of(StudyConfig(), "prisme")
        entries = {"frozen": (system.backbone, [NO_DIAL]), "prisme": (system.model, dials)}
        texts = prompts or _suite_prompts(items)
        ids, stops = (
            system.prompting.encode_prompts(system.tokenizer, texts),
            system.prompting.stop_token_ids,
        )
    else:
        entries = _of_config(load_config(source, overrides))
        vocabulary = entries["frozen"][0].config.vocab_size
        ids = (
            np.random.default_rng(0)
            .integers(vocabulary, size=(items, RANDOM_PROMPT_TOKENS))
            .tolist()
        )
    stock = _contenders(entries, "stock")
    rows = time_decoding(stock + (_fast_contenders(entries) if fast else []), ids, tokens, stops)
    if Compiled.failure:  # those rows were not the fast path after all
        rows = rows[: len(stock)]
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
    return _described(rows) | {
        "prefill_tokens": prefill_tokens,
        "weights": "trained" if stops else "random",
    }


def bench_run(inputs: Inputs, items: int) -> dict[str, Any]:
    """The latencies on which a study's verdicts rest: its first seed, on `dev_iid` prompts."""
    contenders, prompting = _contenders(_of_run(inputs), "stock"), inputs.prompting
    prompts = _run_prompts(inputs, items)
    return _described(
        time_decoding(contenders, prompts, prompting.max_new_tokens, prompting.stop_token_ids)
    )


def _described(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {"rows": rows, "threads": torch.get_num_threads(), **environment()}


def _of_run(inputs: Inputs) -> Entries:
    entries = {}
    for job in inputs.run.jobs:
        if job.system not in entries:
            entries[job.system] = (
                open_system(inputs, job).model,
                dials_of(inputs.config, job.system),
            )
    return entries


def _run_prompts(inputs: Inputs, count: int) -> list[list[int]]:
    prompts = [item["prompt"] for item in inputs.items("dev_iid")[:count]]
    return inputs.prompting.encode_prompts(inputs.tokenizer, prompts)


def _suite_prompts(count: int) -> list[str]:
    small = SuiteSpec(train_items=1, calibration_items=1, regime_items=count)
    return [item["prompt"] for item in generate_split(small, "dev_iid").items]


def _of_config(config: StudyConfig) -> Entries:
    """LoRA merges into the backbone, and `continued` has its shape: both cost what it costs."""
    torch.manual_seed(0)

    def decoder(system: str) -> PreTrainedModel:
        if config.backbone.pretrained:
            return load_lm(config.backbone.pretrained)
        return (
            AutoModelForCausalLM.from_config(decoder_config(config, system))
            .to(world().device)
            .eval()
        )

    models = {"frozen": decoder("frozen")}
    for system in config.systems:
        if system == "matched":
            models[system] = decoder(system)
        elif system in EDITORS:
            models[system] = _scripted(new_editor(config, models["frozen"], system, 0))
    return {system: (model, dials_of(config, system)) for system, model in models.items()}


@torch.no_grad()
def _scripted(model: PrismeForCausalLM) -> PrismeForCausalLM:
    """Untrained routers decide nothing. Entropy and norm get their worst case, never stopping;
    the controller does all its work, and is wired to stop after two actions."""
    model.config.update({"entropy_threshold": 0.0, "norm_threshold": 0.0})
    controller = model.editor.controller
    controller.step[:, 0] = -100
    controller.step[:SCRIPTED_ACTIONS, 0] = 100
    controller.mix.weight[0] = 0
    controller.mix.bias[0] = 0
    controller.predict.weight[0, 0] = 1
    return model


def _contenders(entries: Entries, path: str) -> list[Contender]:
    return [
        Contender(name, dial, path, model)
        for name, (model, dials) in entries.items()
        for dial in dials
    ]


def _fast_contenders(entries: Entries) -> list[Contender]:
    """The backbone and PRISME alone: each other shape would be compiled anew."""
    (backbone, _), (model, dials) = entries["frozen"], entries["prisme"]
    dials = [dial for dial in dials if dial.router in ("uniform", "value")]
    fast = {
        "frozen": (fast_backbone(backbone), [NO_DIAL]),
        "prisme": (copy.copy(model).set_fast_path(), dials),
    }
    return _contenders(fast, "fast")
