"""`--dry-run`: what a study will train, read and store, worked out with nothing downloaded."""

from dataclasses import dataclass

from ..training.recipe import Recipe
from .config import EDITORS, UNSEEDED, StudyConfig
from .systems import decoder_config, decoder_parameters, editor_parameters
from .tables import Table

TOKENS_PER_ITEM, ANSWER_TOKENS, BYTES_PER_ITEM = 35, 2, 200
# Sustained rates assumed for the estimates: planning figures, not measurements.
DEVICES = {"2 CPU cores": 6e10, "one H100": 3e14}
_SECONDS_PER_STEP = 0.03  # the overhead of calls, which dominates small models


@dataclass(frozen=True)
class _Line:
    stage: str
    system: str
    copies: int
    parameters: int
    steps: int
    tokens: int
    operations: float
    disk: float


def plan(config: StudyConfig) -> Table:
    lines = [_line(config, system) for system in config.systems]
    data = config.suite.train_items * BYTES_PER_ITEM
    data += 2 * (config.corpus.max_tokens or 0) if config.corpus else 0
    recipe, use = config.adapter_training, config.data
    stored = (
        use.adapter_items * TOKENS_PER_ITEM
        + bool(recipe.text_rows) * use.adapter_windows * recipe.text_length
    )
    states = min(1e9 * config.states_cap_gb, 2 * stored * config.backbone.width)
    backbone = lines[config.systems.index("frozen")].parameters
    lines.insert(0, _Line("data", "suite, corpus, tokenizer", 1, 0, 0, 0, 0, data))
    lines.append(_Line("B", "stored states", 1, 0, 0, stored, 2 * backbone * stored, states))
    lines.sort(key=lambda line: (line.stage != "data", line.stage))
    rows = [
        [
            line.stage,
            line.system,
            str(line.copies),
            *(f"{n:,}" if n else "" for n in (line.parameters, line.steps, line.tokens)),
            *_costs([line]),
        ]
        for line in lines
    ]
    rows.append(
        ["all", "", "", "", "", f"{sum(n.copies * n.tokens for n in lines):,}", *_costs(lines)]
    )
    columns = ["stage", "system", "runs", "parameters", "steps", "tokens", "disk", *DEVICES]
    rates = " and ".join(f"{rate / 1e12:g} TFLOP/s" for rate in DEVICES.values())
    note = f"Then eval, bench and report. Times are estimates of training alone, at {rates}."
    if config.backbone.pretrained:
        note += " The pretrained backbone's size is taken from the shape given in the config."
    return Table(f"Plan of {config.name}", columns, rows, note, text_columns=2)


def _line(config: StudyConfig, system: str) -> _Line:
    # A pretrained model's own config would be a download.
    shaped = config.model_copy(
        update={"backbone": config.backbone.model_copy(update={"pretrained": None})}
    )
    decoder = decoder_parameters(decoder_config(shaped, system))
    if system in UNSEEDED:
        recipe = config.backbone_training
        steps = 0 if config.backbone.pretrained else recipe.steps
        tokens = steps * _tokens_per_step(recipe)
        return _Line(
            "A", system, 1, decoder, steps, tokens, 6 * decoder * tokens, 4 * decoder * bool(steps)
        )
    recipe, added = (
        config.adapter_training,
        editor_parameters(config, config.backbone.width, EDITORS.get(system, "sparse")),
    )
    if system.startswith("lora"):
        recipe = recipe.model_copy(update=config.lora.model_dump(exclude_none=True))
    tokens, trained = (
        recipe.steps * _tokens_per_step(recipe),
        decoder if system == "continued" else added,
    )
    operations = (6 if system == "continued" else 4) * decoder * tokens
    if system in EDITORS:
        scored = recipe.steps * (
            recipe.batch_size * ANSWER_TOKENS + recipe.text_rows * config.data.scored_per_window
        )
        head = config.backbone.width * config.backbone.vocab_size
        operations = 2 * added * tokens + (16 * added + 4 * head) * scored
    disk = 4 * (trained if config.backbone.pretrained else decoder + added)
    stage = "B-D" if system in EDITORS else "B"
    return _Line(stage, system, len(config.seeds), trained, recipe.steps, tokens, operations, disk)


def _tokens_per_step(recipe: Recipe) -> int:
    return recipe.batch_size * TOKENS_PER_ITEM + recipe.text_rows * recipe.text_length


def _costs(lines: list[_Line]) -> list[str]:
    disk = sum(line.copies * line.disk for line in lines)
    operations = sum(line.copies * line.operations for line in lines)
    overhead = _SECONDS_PER_STEP * sum(line.copies * line.steps for line in lines)
    times = [
        _duration(operations / rate + overhead) if operations else "" for rate in DEVICES.values()
    ]
    return [f"{disk / 1e9:.2f} GB", *times]


def _duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"
